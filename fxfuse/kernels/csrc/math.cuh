// Branch-free math for the table of ops. NaN and the infinities come out as in PyTorch.
//
// The generated source defines FXFUSE_PRECISE: 1 keeps every function within a few float32 ulps, and 0 allows about
// 1e-6, for products that were rounded to 11 bits or fewer. Polynomials are weighted minimax fits.
#pragma once
#include "types.cuh"

namespace fxfuse {

constexpr bool PRECISE = FXFUSE_PRECISE;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

#define FXFUSE_UNARY(name, instruction)                 \
  DEVICE float name(float x) {                          \
    float y;                                            \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x));     \
    return y;                                           \
  }
#define FXFUSE_BINARY(name, instruction)                          \
  DEVICE float name(float a, float b) {                           \
    float y;                                                      \
    asm(instruction " %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));   \
    return y;                                                     \
  }

// `fast_` functions are one instruction, and flush subnormal numbers to zero.
FXFUSE_UNARY(fast_exp2, "ex2.approx.ftz.f32")
FXFUSE_UNARY(fast_log2, "lg2.approx.ftz.f32")
FXFUSE_UNARY(fast_reciprocal, "rcp.approx.ftz.f32")
FXFUSE_UNARY(square_root, "sqrt.approx.f32")
FXFUSE_BINARY(maximum, "max.NaN.f32")
FXFUSE_BINARY(minimum, "min.NaN.f32")
DEVICE i64 maximum(i64 a, i64 b) { return a > b ? a : b; }
DEVICE i64 minimum(i64 a, i64 b) { return a < b ? a : b; }

// What `div.full` does, spelt out so that quotients with one divisor share all but two multiplications.
DEVICE float divide(float a, float b) {
  const float scale = fabsf(b) > 0x1p126f ? 0.25f : fabsf(b) < 0x1p-126f ? 0x1p24f : 1.f;
  return a * scale * fast_reciprocal(b * scale);
}

// c0 + c1 x + c2 x² + ...
template <class... Rest> DEVICE float polynomial(float x, float c0, Rest... rest) {
  if constexpr (sizeof...(Rest) == 0) return c0;
  else return fmaf(polynomial(x, rest...), x, c0);
}

DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
DEVICE float exponential(float x) {
  const float root = fast_exp2(x * (LOG2_E / 2));  // its square may be subnormal
  return PRECISE ? expf(x) : root * root;
}
DEVICE float sigmoid(float x) { return fast_reciprocal(1.f + (PRECISE ? expf(-x) : fast_exp(-x))); }

DEVICE float exp_minus_one(float x) {
  if (PRECISE) return expm1f(x);
  return fabsf(x) < 0.125f ? x * polynomial(x, 1.f, 1.f / 2, 1.f / 6, 1.f / 24) : fast_exp(x) - 1.f;
}

DEVICE float log_one_plus(float x) {
  if (PRECISE) return log1pf(x);
  return fabsf(x) < 0.0625f ? x * polynomial(x, 1.f, -1.f / 2, 1.f / 3, -1.f / 4, 1.f / 5) : fast_log2(1.f + x) * LN_2;
}

DEVICE float hyperbolic_tangent(float x) {
  const float square = x * x;
  const float rest = PRECISE ? polynomial(square, -0.333326215f, 0.133135194f, -0.0522310326f, 0.0156403566f)
                             : polynomial(square, -0.333245714f, 0.128764212f);
  const float near = fmaf(x, square * rest, x);
  const float far = fmaf(-2.f, fast_reciprocal(1.f + fast_exp2(x * (2 * LOG2_E))), 1.f);
  return square < (PRECISE ? 0.36f : 0.0625f) ? near : far;
}

// P(Z > |x|) for a standard normal Z, to 3e-7 (1e-7 if PRECISE). Both exponents fall without bound, so need no clamp.
DEVICE float normal_tail(float x) {
  const float a = fabsf(x);
  return fast_exp2(PRECISE ? polynomial(a, -1.f, -1.15111463f, -0.459117439f, -0.0527805235f, 0.00747142766f,
                                        -0.00044041851f, -6.55888465e-05f, 1.51772692e-05f, -9.1406121e-07f)
                           : polynomial(a, -1.f, -1.15109135f, -0.459254722f, -0.0525611668f, 0.00739746461f,
                                        -0.000520448708f));
}

DEVICE float gelu(float x) { return x * fabsf(float(x > 0.f) - normal_tail(x)); }

// (1 + tanh u) / 2 is sigmoid(2u).
DEVICE float gelu_tanh(float x) {
  constexpr float SCALE = -2 * 0.7978845608028654f * LOG2_E;
  return x * fast_reciprocal(1.f + fast_exp2(x * fmaf(x * x, SCALE * 0.044715f, SCALE)));
}

DEVICE float gelu_slope(float x) {
  const float density = fast_exp2(fmaf(x * x, -0.5f * LOG2_E, -1.32574806f));  // the constant is log2 sqrt(2 pi)
  return fmaf(x, density, fabsf(float(x > 0.f) - normal_tail(x)));
}

DEVICE float gelu_tanh_slope(float x) {
  constexpr float SCALE = 2 * 0.7978845608028654f;
  const float square = x * x;
  const float gate = fast_reciprocal(1.f + fast_exp2(x * fmaf(square, -SCALE * LOG2_E * 0.044715f, -SCALE * LOG2_E)));
  return fmaf(x * fmaf(-gate, gate, gate), fmaf(square, 3 * SCALE * 0.044715f, SCALE), gate);
}

DEVICE float error_function(float x) {
  if (PRECISE) return erff(x);
  const float square = x * x, far = copysignf(fmaf(-2.f, normal_tail(x * 1.41421356f), 1.f), x);
  return square < 0.01f ? x * fmaf(square, -0.37519f, 1.128378f) : far;
}

}  // namespace fxfuse
