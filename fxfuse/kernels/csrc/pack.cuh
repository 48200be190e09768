// Copies an operand of any strides to aligned K-major rows, and splits it if the main loop needs that.
#pragma once
#include "ptx.cuh"
#include "routes.cuh"
#include "split.cuh"

namespace fxfuse {

constexpr int PACK_SQUARE = 64, PACK_THREADS = 256;

// `from` is [length, depth]. A CTA moves one square, and they are numbered row by row. TRANSPOSE reads it along
// `length`, and turns it in shared memory. A thread has all its loads in flight at once.
// A split row holds 32 high parts, then their 32 corrections, and so on, with zeros to fill the last block.
template <bool SPLIT, bool TRANSPOSE, class T, bool ALIGNED, class Packed>
DEVICE void pack_operand(const Tensor<T, ALIGNED>& from, const Tensor<Packed, true>& to, int length, int depth,
                         u32 number) {
  constexpr int STEP = PACK_THREADS / PACK_SQUARE, COUNT = PACK_SQUARE / STEP;
  const u32 across = (depth + PACK_SQUARE - 1) / PACK_SQUARE;
  const int top = number / across * PACK_SQUARE, left = number % across * PACK_SQUARE;
  const int fast = threadIdx.x % PACK_SQUARE, slow = threadIdx.x / PACK_SQUARE;

  T elements[COUNT];
  UNROLL for (int e = 0; e < COUNT; ++e) {
    const int row = top + (TRANSPOSE ? fast : slow + e * STEP), k = left + (TRANSPOSE ? slow + e * STEP : fast);
    elements[e] = row < length && k < depth ? from.at(row, k) : T{};
  }
  if constexpr (TRANSPOSE) {
    __shared__ T square[PACK_SQUARE][PACK_SQUARE + 4 / sizeof(T)];
    __syncthreads();  // the square before may still be being read
    UNROLL for (int e = 0; e < COUNT; ++e) square[fast][slow + e * STEP] = elements[e];
    __syncthreads();
    UNROLL for (int e = 0; e < COUNT; ++e) elements[e] = square[slow + e * STEP][fast];
  }
  const int k = left + fast;
  UNROLL for (int e = 0; e < COUNT; ++e) {
    const int row = top + slow + e * STEP;
    if (row >= length || (SPLIT ? k / 32 * 32 : k) >= depth) continue;
    if constexpr (SPLIT) {
      const Halves halves = split<false>(elements[e]);
      to.at(row, k + k / 32 * 32) = __uint_as_float(halves.high);
      to.at(row, k + k / 32 * 32 + 32) = __uint_as_float(halves.corrections);
    } else {
      to.at(row, k) = elements[e];
    }
  }
}

// Calls `body(number)` for this CTA's squares. With a verdict, that is only if a scaled product has failed its guard.
template <class Body> DEVICE void each_square(u32 count, const int* failed, Body body) {
  follow_previous_kernel();
  if (failed && !__ldcg(failed)) return;
  ROLLED for (u32 number = blockIdx.x; number < count; number += gridDim.x) body(number);
}

// Zeroes the mailboxes of rows.cuh, the flags of relief.cuh, or the count of pacer.cuh.
DEVICE void clear(uint4* words, int count) {
  follow_previous_kernel();
  for (int at = blockIdx.x * PACK_THREADS + threadIdx.x; at < count; at += gridDim.x * PACK_THREADS) words[at] = {};
}

// Each thread lists one tile. All of them walk all the ends, so those are first brought to shared memory.
template <int MAX_EXPERTS>
DEVICE void list_routes(const Routes& routes, const Tensor<int>& ends, const Routing& routing) {
  __shared__ int near[MAX_EXPERTS];
  follow_previous_kernel();
  for (int expert = threadIdx.x; expert < routing.experts; expert += PACK_THREADS) near[expert] = ends.at(0, expert);
  __syncthreads();
  list_route(routes, near, routing, blockIdx.x * PACK_THREADS + threadIdx.x);
}

}  // namespace fxfuse
