// A warp's operands in registers, read from a bay, and the warp-level matrix instruction of sm_80 and later.
//
// A step is 32 bytes of K. A has four registers for 16 positions; register r holds position lane / 4 + 8 (r % 2), in
// half r / 2 of the step. B has two for 8 positions, one for each half.
#pragma once
#include "geometry.cuh"
#include "ptx.cuh"

namespace fxfuse {

constexpr int STEPS = 4;  // in one bay

template <int BYTES, bool K_MAJOR> DEVICE void load_a(u32 (&r)[4], u32 slab, int step) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 % 4 * 16;
  if constexpr (K_MAJOR) {
    load_matrices(r, slab + swizzled(first + lane % 16, 2 * step + lane / 16));  // a pair of halves may be a float
  } else if constexpr (BYTES == 2) {
    load_transposed_matrices(r, slab + swizzled(16 * step + lane / 16 * 8 + lane % 8, first / 8 + lane / 8 % 2));
  } else {
    UNROLL for (int e = 0; e < 4; ++e) {
      const int position = first + lane / 4 + e % 2 * 8, depth = lane % 4 + e / 2 * 4;
      r[e] = load_shared(slab + position / 32 * 4096 + step * 1024 + swizzled(depth, position % 32 / 4) +
                         position % 4 * 4);
    }
  }
}

// The 16 positions from `first`. Only 16-bit operands may be other than K-major.
template <bool K_MAJOR> DEVICE void load_b(u32 (&r)[4], u32 tile, int first, int step) {
  const int lane = threadIdx.x % 32;
  if constexpr (K_MAJOR) {
    load_matrices(r, tile + first * 128 + swizzled(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
  } else {
    load_transposed_matrices(r, tile + first / 64 * 8192 + swizzled(16 * step + lane % 16, first % 64 / 8 + lane / 16));
  }
}

#define FXFUSE_MMA(KIND)                                                                                         \
  asm("mma.sync.aligned." KIND " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// 16 x 16 accumulators, in the order of tile.cuh.
template <class T> DEVICE void mma(float* d, const u32 (&a)[4], const u32* b) {
  UNROLL for (int half = 0; half < 2; ++half, d += 4, b += 2) {
    if constexpr (same<T, bf16>) FXFUSE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
    else if constexpr (same<T, f16>) FXFUSE_MMA("m16n8k16.row.col.f32.f16.f16.f32");
    else FXFUSE_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
}

// The instruction would truncate instead.
DEVICE void round_to_tf32(u32 (&r)[4]) {
  UNROLL for (u32& word : r) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
}

}  // namespace fxfuse
