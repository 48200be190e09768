// Sums the rows of a matrix, each times a weight: half of a sum of a product that needs no matmul.
#pragma once
#include "ptx.cuh"
#include "states.cuh"

namespace fxfuse {

constexpr int FOLD_THREADS = 512, FOLD_LANES = 16;  // so many threads lie side by side along a row

struct Unweighted {
  DEVICE float at(int, int) const { return 1.f; }
};

// Row y of `sums` receives the sum of the yth of `parts` runs of rows. VECTOR is 1 or divides `columns`.
template <int VECTOR, class T, bool ALIGNED, class Weights>
DEVICE void fold_rows(const Tensor<T, ALIGNED>& matrix, const Weights& weights, const Tensor<float>& sums, int rows,
                      int columns, int parts) {
  constexpr int WIDTH = FOLD_LANES * VECTOR, HEIGHT = FOLD_THREADS / FOLD_LANES, IN_FLIGHT = 8;
  __shared__ float staged[HEIGHT][WIDTH];
  const u32 across = (columns + WIDTH - 1) / WIDTH;
  const int part = blockIdx.x / across, left = blockIdx.x % across * WIDTH;
  const int lane = threadIdx.x % FOLD_LANES, member = threadIdx.x / FOLD_LANES, column = left + lane * VECTOR;
  const int last = column < columns ? i64(rows) * (part + 1) / parts : 0;
  follow_previous_kernel();

  float totals[VECTOR] = {};
  for (int first = i64(rows) * part / parts + member; first < last; first += IN_FLIGHT * HEIGHT) {
    Packet<T, VECTOR> packets[IN_FLIGHT];
    float factors[IN_FLIGHT], step[VECTOR] = {};  // two levels of sums keep the rounding errors of a long one small
    UNROLL for (int r = 0; r < IN_FLIGHT; ++r) {
      const int row = first + r * HEIGHT;
      packets[r] = row < last ? matrix.template packet<VECTOR>(row, column) : Packet<T, VECTOR>{};
      factors[r] = row < last ? weights.at(row, 0) : 0.f;
    }
    UNROLL for (int e = 0; e < VECTOR; ++e) {
      UNROLL for (int r = 0; r < IN_FLIGHT; ++r) step[e] = fmaf(packets[r][e], factors[r], step[e]);
      totals[e] += step[e];
    }
  }
  UNROLL for (int e = 0; e < VECTOR; ++e) staged[member][lane * VECTOR + e] = totals[e];
  __syncthreads();
  if (threadIdx.x < WIDTH && left + threadIdx.x < columns) {
    float column_of[HEIGHT];
    UNROLL for (int r = 0; r < HEIGHT; ++r) column_of[r] = staged[r][threadIdx.x];
    sums.at(part, left + threadIdx.x) = total<HEIGHT>(column_of);
  }
}

}  // namespace fxfuse
