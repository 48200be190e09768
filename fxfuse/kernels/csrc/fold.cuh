// Sums the rows of a matrix, each times a weight: half of a sum of a product that needs no matmul.
#pragma once
#include "ptx.cuh"
#include "states.cuh"

namespace fxfuse {

constexpr int FOLD_THREADS = 512;

struct Unweighted {
  DEVICE float at(int, int) const { return 1.f; }
};

template <class T> DEVICE T read_once(const T& from) {
  if constexpr (sizeof(T) < 16) return from;
  const uint4 words = __ldcs(reinterpret_cast<const uint4*>(&from));  // evicts no other line before itself
  T packet;
  memcpy(&packet, &words, sizeof(T));
  return packet;
}

// Row y of `sums` receives the sum of the yth of `parts` runs of rows. VECTOR is 1 or divides `columns`.
template <int VECTOR, class T, bool ALIGNED, class Weights>
DEVICE void fold_rows(const Tensor<T, ALIGNED>& matrix, const Weights& weights, const Tensor<float>& sums, int rows,
                      int columns, int parts) {
  constexpr int LANES = VECTOR == 1 ? 32 : 8;  // side by side along a row
  constexpr int WIDTH = LANES * VECTOR, HEIGHT = FOLD_THREADS / LANES, WARPS = FOLD_THREADS / 32, IN_FLIGHT = 16;
  __shared__ float by_warp[WARPS][WIDTH];
  const u32 across = (columns + WIDTH - 1) / WIDTH;
  const int part = blockIdx.x / across, left = blockIdx.x % across * WIDTH;
  const int lane = threadIdx.x % LANES, member = threadIdx.x / LANES, column = left + lane * VECTOR;
  const int last = column < columns ? i64(rows) * (part + 1) / parts : 0;
  follow_previous_kernel();

  float totals[VECTOR] = {};
  for (int first = i64(rows) * part / parts + member; first < last; first += IN_FLIGHT * HEIGHT) {
    Packet<T, VECTOR> packets[IN_FLIGHT];
    float factors[IN_FLIGHT], step[VECTOR] = {};  // two levels of sums keep the rounding errors of a long one small
    UNROLL for (int r = 0; r < IN_FLIGHT; ++r) {
      const int row = first + r * HEIGHT;
      packets[r] = row < last ? read_once(matrix.template packet<VECTOR>(row, column)) : Packet<T, VECTOR>{};
      factors[r] = row < last ? weights.at(row, 0) : 0.f;
    }
    UNROLL for (int e = 0; e < VECTOR; ++e) {
      UNROLL for (int r = 0; r < IN_FLIGHT; ++r) step[e] = fmaf(packets[r][e], factors[r], step[e]);
      totals[e] += step[e];
    }
  }
  UNROLL for (int e = 0; e < VECTOR; ++e) {
    UNROLL for (int distance = LANES; distance < 32; distance *= 2) totals[e] += exchange(totals[e], distance);
    if (threadIdx.x % 32 < LANES) by_warp[threadIdx.x / 32][lane * VECTOR + e] = totals[e];
  }
  __syncthreads();
  if (threadIdx.x < WIDTH && left + threadIdx.x < columns) {
    float run[WARPS];
    UNROLL for (int warp = 0; warp < WARPS; ++warp) run[warp] = by_warp[warp][threadIdx.x];
    sums.at(part, left + threadIdx.x) = total<WARPS>(run);
  }
}

}  // namespace fxfuse
