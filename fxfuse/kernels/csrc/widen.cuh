// 8-bit weights become the tensor cores' 16-bit A in registers, so no wide copy of them is ever in memory.
// Every such value is exact in both 16-bit types.
#pragma once
#include "ptx.cuh"

namespace fxfuse {

// Two adjacent bytes, as a pair of Wide.
template <class Narrow, class Wide> DEVICE u32 widened(u32 bytes) {
  if constexpr (same<Narrow, i8>) {
    // A byte is its low seven bits, less 128 if its top one is set. As the last bits of a float whose unit in the last
    // place is 1, each part is that number plus BASE, and the two BASEs cancel.
    constexpr u32 BASE = same<Wide, bf16> ? 0x43004300 : 0x64006400;
    const u32 apart = __byte_perm(bytes, 0, 0x4140), top = (apart & 0x00800080) | BASE;
    u32 pair = (apart & 0x007f007f) | BASE;
    if constexpr (same<Wide, bf16>) asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(top));
    else asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(top));
    return pair;
  } else {
    const u32 pair = as_halves<Narrow>(bytes);
    return same<Wide, f16> ? pair : pack<Wide>(unpack<f16>(pair, false), unpack<f16>(pair, true));
  }
}

// As `load_a` of fragments.cuh, from a K-major slab whose rows are 64 bytes long.
template <class Narrow, class Wide> DEVICE void load_widened(u32 (&r)[4], u32 slab, int step) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 % 4 * 16;
  UNROLL for (int e = 0; e < 4; ++e) {
    const u32 unit = slab + swizzled<4>(first + lane / 4 + e % 2 * 8, step);
    r[e] = widened<Narrow, Wide>(load_shared_pair(unit + e / 2 * 8 + lane % 4 * 2));
  }
}

}  // namespace fxfuse
