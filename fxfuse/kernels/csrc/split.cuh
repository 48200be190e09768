// float32 on tensor cores:  a * b = hi(a) * hi(b) + lo(a) * b + a * lo(b),  where hi rounds to TF32 and lo is the rest.
// The first term is a TF32 product. The other two are one bf16 product of twice the depth, on `corrections`.
#pragma once
#include "types.cuh"

namespace fxfuse {

struct Halves { u32 high, corrections; };

// The two operands order their corrections oppositely, so that each one's `lo` meets the other's whole value.
// Clamping to the largest bf16 keeps both roundings finite; what it takes off, an infinity or a NaN too, stays in `lo`.
template <bool LOW_FIRST> DEVICE Halves split(float x) {
  float whole;
  u32 high;
#ifdef HOPPER
  asm("min.xorsign.abs.f32 %0, %1, 0f7f7f0000;" : "=f"(whole) : "f"(x));
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(high) : "f"(whole));
#else
  whole = copysignf(fminf(fabsf(x), __uint_as_float(0x7f7f0000)), x);
  high = (__float_as_uint(whole) + 0x1000) & ~0x1fffu;
#endif
  const float low = x - __uint_as_float(high);
  return {high, LOW_FIRST ? pack<bf16>(low, whole) : pack<bf16>(whole, low)};
}

}  // namespace fxfuse
