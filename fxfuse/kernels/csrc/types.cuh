// Element types, and 2-D tensors of them. No system header is used, so NVRTC needs no toolkit.
#pragma once

// Plain sm_90 takes the same branches as every other GPU, which lets a Hopper card test them.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOPPER
#endif

#define DEVICE __device__ __forceinline__
#define INLINE __attribute__((always_inline))  // for a lambda
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define INF (__int_as_float(0x7f800000))
#define NOT_A_NUMBER (__int_as_float(0x7fffffff))

namespace fxfuse {

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

template <class T> using Pointer = T*;  // so that a kernel's `const` parameter does not point to const

struct bf16 { u16 bits; };
struct f16 { u16 bits; };
struct i8 { char bits; };
struct e4m3 { char bits; };
struct e5m2 { char bits; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool quantised = same<T, i8> || same<T, e4m3> || same<T, e5m2>;

// An element in the type that it is computed in.
DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
// Two adjacent 8-bit floats, as a pair of f16, in which they are exact.
template <class T> DEVICE u32 as_halves(u16 bytes) {
  u32 pair;
  if constexpr (same<T, e4m3>) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  else asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}
template <class T> DEVICE auto widen(T x) {
  if constexpr (same<T, i8>) return float(static_cast<signed char>(x.bits));
  else if constexpr (quantised<T>) return widen(f16{u16(as_halves<T>(x.bits & 0xff))});
  else return x;
}

// Two 16-bit floats in a word, the first in the low half. Converting two costs no more than converting one.
template <class T> DEVICE u32 pack(float low, float high) {
  u32 word;
  if constexpr (same<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
template <class T> DEVICE float unpack(u32 word, bool high) {
  if constexpr (same<T, bf16>) return __uint_as_float(high ? word & 0xffff0000 : word << 16);
  else return widen(f16{u16(high ? word >> 16 : word)});
}

// Two 8-bit elements, the first in the low byte. As in PyTorch, i8 truncates and e5m2 overflows to infinity. e4m3
// saturates; its releases differ there, so a Program spells out what it wants.
template <class T> DEVICE u16 pack_bytes(float low, float high) {
  u16 bytes;
  if constexpr (same<T, i8>) {
    bytes = __byte_perm(int(low), int(high), 0x40);
  } else if constexpr (same<T, e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  } else {  // infinity is the code after the largest number's
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    bytes += (fabsf(low) >= 61440.f) + 256 * (fabsf(high) >= 61440.f);
  }
  return bytes;
}

// A lone f16 is converted in the high half. In the low one, ptxas takes it to read an accumulator too early, and
// serialises the main loop.
template <class T, class Wide> DEVICE T narrow(Wide x) {
  if constexpr (same<T, f16>) return T{u16(pack<T>(0.f, x) >> 16)};
  else if constexpr (same<T, bf16>) return T{u16(pack<T>(x, 0.f))};
  else if constexpr (quantised<T>) return T{char(pack_bytes<T>(x, 0.f))};
  else return x;
}

template <class T> DEVICE float round_to(float x) {
  if constexpr (same<T, bf16>) return __uint_as_float(pack<bf16>(0.f, x));
  else return widen(narrow<T>(x));
}

// COUNT adjacent elements, moved by the widest accesses that their alignment allows.
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Packet {
  static constexpr bool PAIRED = sizeof(T) == 2 && COUNT > 1;
  template <bool, class Unused = void> struct Storage { T at[COUNT]; };
  template <class Unused> struct Storage<true, Unused> { u32 at[COUNT / 2]; };
  Storage<PAIRED> storage;

  DEVICE auto operator[](int e) const {
    if constexpr (PAIRED) return unpack<T>(storage.at[e / 2], e % 2);
    else return widen(storage.at[e]);
  }
  template <class Wide> DEVICE static Packet of(const Wide* values) {
    Packet packet;
    UNROLL for (int e = 0; e < (PAIRED ? COUNT / 2 : COUNT); ++e) {
      if constexpr (PAIRED) packet.storage.at[e] = pack<T>(values[2 * e], values[2 * e + 1]);
      else packet.storage.at[e] = narrow<T>(values[e]);
    }
    return packet;
  }
};

// Columns lie in groups of two halves, each HALF long. A column's partner has its place in the other half.
template <int HALF> DEVICE constexpr bool in_first_half(u32 column) { return column % (2 * HALF) < HALF; }
template <int HALF> DEVICE constexpr u32 partner_of(u32 column) {
  return in_first_half<HALF>(column) ? column + HALF : column - HALF;
}

// A dimension of size 1 has stride 0, so it takes any index. ALIGNED promises that rows are contiguous and start on
// 16-byte boundaries. With a PERIOD there are only so many columns, which repeat. With a HALF, each is its partner's.
template <class T, bool ALIGNED = false, int PERIOD = 0, int HALF = 0> struct Tensor {
  T* data;
  i64 row_stride, column_stride;

  DEVICE T& at(int row, int column) const {
    if constexpr (HALF > 0) column = partner_of<HALF>(column);
    if constexpr (PERIOD > 0) column = u32(column) % PERIOD;
    return data[row * row_stride + column * (ALIGNED ? 1 : column_stride)];
  }
  template <int COUNT> DEVICE Packet<T, COUNT>& packet(int row, int column) const {
    return reinterpret_cast<Packet<T, COUNT>&>(at(row, column));
  }
};

// One T for each sample, `stride` elements apart. T is 2-D, and has a pointer named `data`.
template <class T> struct Batched {
  T first;
  i64 stride;

  DEVICE T of(int sample) const {
    T one = first;
    one.data += sample * stride;
    return one;
  }
};

// Divides numbers below 2^31 in three instructions, by constants that the planner worked out.
struct Divisor {
  u32 value, multiplier, shift;

  DEVICE friend u32 operator/(u32 n, const Divisor& d) { return (__umulhi(n, d.multiplier) + n) >> d.shift; }
  DEVICE friend u32 operator%(u32 n, const Divisor& d) { return n - n / d * d.value; }
};

// The axes of the product: a row of it is a position along M.
enum Axis { ROWS, COLUMNS };

}  // namespace fxfuse
