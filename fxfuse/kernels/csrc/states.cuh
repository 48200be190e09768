// Reductions. A state starts empty, adds values, merges with another, and answers through methods that are named
// after the rows of the table of ops.
//
// `add` takes a few values at once, and a Line that says where they lie along the reduced axis:
//     line.index(t)   the position of v[t], which rises with t
//     line.valid(t)   whether v[t] counts; if not, it has been replaced by the state's neutral()
//     line.whole()    whether they all count
#pragma once
#include "math.cuh"

#ifndef __CUDACC_RTC__
extern "C" __device__ void __assertfail(const char* message, const char* file, unsigned line, const char* function,
                                        size_t);
#endif

namespace fxfuse {

// Combines as a tree, whose steps can overlap and whose rounding errors grow slowly.
template <int N, class T, class Combine> DEVICE T tree(const T* v, Combine combine) {
  if constexpr (N == 1) return v[0];
  else return combine(tree<N / 2>(v, combine), tree<N - N / 2>(v + N / 2, combine));
}
template <int N, class T> DEVICE T total(const T* v) { return tree<N>(v, [](T a, T b) { return a + b; }); }
template <int N, bool LARGEST = true> DEVICE float extreme(const float* v) {
  return tree<N>(v, [](float a, float b) { return LARGEST ? maximum(a, b) : minimum(a, b); });
}

// Word by word: choosing between two structs would move both from registers to local memory.
template <class State> DEVICE State select(bool first, State a, State b) {
  u32 words[2][sizeof(State) / 4];
  memcpy(words[0], &a, sizeof(State));
  memcpy(words[1], &b, sizeof(State));
  UNROLL for (int w = 0; w < sizeof(State) / 4; ++w) words[0][w] = first ? words[0][w] : words[1][w];
  memcpy(&a, words[0], sizeof(State));
  return a;
}

template <class T> struct Total {
  T value = 0;

  DEVICE static T neutral() { return 0; }
  template <int N, class Line> DEVICE void add(const T (&v)[N], const Line&) { value += total<N>(v); }
  DEVICE void merge(const Total& other) { value += other.value; }
  DEVICE T sum(int) const { return value; }
  DEVICE T mean(int length) const { return value / length; }
};
using Sum = Total<float>;
using Mean = Total<float>;
using IntegerSum = Total<i64>;

template <bool LARGEST> struct Extreme {
  float best = neutral();

  DEVICE static float neutral() { return LARGEST ? -INF : INF; }
  template <int N, class Line> DEVICE void add(const float (&v)[N], const Line&) { merge({extreme<N, LARGEST>(v)}); }
  DEVICE void merge(const Extreme& other) { best = LARGEST ? maximum(best, other.best) : minimum(best, other.best); }
  DEVICE float max(int) const { return best; }
  DEVICE float min(int) const { return best; }
};
using Max = Extreme<true>;
using Min = Extreme<false>;

// NaN beats every number, and the first of equals wins. Position 0 is the right answer until something beats the
// neutral value, because then every value equals it.
template <bool LARGEST> struct alignas(8) ArgExtreme {
  float best = neutral();
  int position = 0;

  DEVICE static float neutral() { return LARGEST ? -INF : INF; }
  DEVICE static bool beats(float a, float b) { return !(LARGEST ? a <= b : a >= b) & (b == b); }

  // Lines must come in rising order. Only the best of a line beats `bound`, be that a number or NaN.
  template <int N, class Line> DEVICE void add(const float (&v)[N], const Line& line) {
    constexpr float LEAST = 1.4e-45f, MOST = 3.4028234664e38f;
    const float top = extreme<N, LARGEST>(v);
    const float bound = top == top ? fminf(__fadd_rd(LARGEST ? top : -top, -LEAST), MOST) : INF;
    int offset = line.index(N - 1) - line.index(0);
    UNROLL for (int t = N - 2; t >= 0; --t) {
      offset = (LARGEST ? v[t] : -v[t]) <= bound ? offset : line.index(t) - line.index(0);
    }
    const bool better = beats(top, best);
    best = better ? top : best, position = better ? line.index(0) + offset : position;
  }
  DEVICE void merge(const ArgExtreme& other) {
    const bool better = beats(other.best, best) | ((other.position < position) & !beats(best, other.best));
    best = better ? other.best : best, position = better ? other.position : position;
  }
  DEVICE float max(int) const { return best; }
  DEVICE float min(int) const { return best; }
  DEVICE i64 argmax(int) const { return position; }
  DEVICE i64 argmin(int) const { return position; }
};
using ArgMax = ArgExtreme<true>;
using ArgMin = ArgExtreme<false>;

// `sum` is the sum of exp(v - shift(top)). The subtraction comes before the scaling to base 2, which would lose the
// difference between huge logits.
struct alignas(8) MaxSumExp {
  float top = neutral(), sum = 0.f;

  DEVICE static float neutral() { return -INF; }
  DEVICE static float shift(float top) { return fabsf(top) == INF ? 0.f : top; }

  template <int N, class Line> DEVICE void add(const float (&v)[N], const Line&) {
    const float next = maximum(top, extreme<N>(v)), by = shift(next);
    float terms[N];
    UNROLL for (int t = 0; t < N; ++t) terms[t] = fast_exp(v[t] - by);
    // The choice lets a first line compile to no rescaling. An exponential inside it would make it a branch.
    const float added = total<N>(terms), both = fmaf(sum, fast_exp(top - by), added);
    sum = sum == 0.f ? added : both;
    top = next;
  }
  DEVICE void merge(const MaxSumExp& other) {
    const float next = maximum(top, other.top), by = shift(next);
    sum = fmaf(sum, fast_exp(top - by), other.sum * fast_exp(other.top - by));
    top = next;
  }
  DEVICE float max(int) const { return top; }
  DEVICE float sumexp(int) const { return sum; }
};

// As above, with `moment`, the sum of d * exp(d) for d = v - shift(top). An entropy needs all three.
struct Entropy {
  float top = neutral(), sum = 0.f, moment = 0.f;

  DEVICE static float neutral() { return -INF; }

  // The same sums, about another shift. A sum of zero means that `top` is -inf, and 0 * -inf must not be formed.
  DEVICE Entropy about(float by) const {
    const float step = top - by, factor = fast_exp(step);
    return {top, sum * factor, sum == 0.f ? moment : fmaf(step * factor, sum, moment * factor)};
  }
  template <int N, class Line> DEVICE void add(const float (&v)[N], const Line& line) {
    const float next = maximum(top, extreme<N>(v)), by = MaxSumExp::shift(next);
    float terms[N], moments[2] = {};
    UNROLL for (int t = 0; t < N; ++t) {
      terms[t] = fast_exp(v[t] - by);
      moments[t % 2] = fmaf(terms[t], line.whole() || line.valid(t) ? v[t] - by : 0.f, moments[t % 2]);
    }
    const Entropy old = about(by);
    *this = {next, old.sum + total<N>(terms), old.moment + total<2>(moments)};
  }
  DEVICE void merge(const Entropy& other) {
    const float next = maximum(top, other.top), by = MaxSumExp::shift(next);
    const Entropy a = about(by), b = other.about(by);
    *this = {next, a.sum + b.sum, a.moment + b.moment};
  }
  DEVICE float max(int) const { return top; }
  DEVICE float sumexp(int) const { return sum; }
  DEVICE float sumxexp(int) const { return moment + (top - top); }
};

// Chan's pairwise update: squares are taken about a nearby mean, so a large offset cancels nothing.
struct Moments {
  float count = 0.f, center = 0.f, squares = 0.f;

  DEVICE static float neutral() { return 0.f; }
  template <int N, class Line> DEVICE void add(const float (&v)[N], const Line& line) {
    Moments part;
    if (line.whole()) {
      part = {N, total<N>(v) * (1.f / N), 0.f};
      UNROLL for (int t = 0; t < N; ++t) part.squares = fmaf(v[t] - part.center, v[t] - part.center, part.squares);
    } else {
      UNROLL for (int t = 0; t < N; ++t) part.count += line.valid(t);
      part.center = divide(total<N>(v), fmaxf(part.count, 1.f));
      UNROLL for (int t = 0; t < N; ++t) {
        part.squares += line.valid(t) ? (v[t] - part.center) * (v[t] - part.center) : 0.f;
      }
    }
    Moments merged = *this;
    merged.merge(part);
    *this = select(count == 0.f, part, merged);  // so the first line of a tile compiles to no merge
  }
  DEVICE void merge(const Moments& other) {
    const float share = other.count * fast_reciprocal(fmaxf(count + other.count, 1.f)), gap = other.center - center;
    squares += fmaf(gap * share * count, gap, other.squares);
    // An infinite mean must stay infinite, which stepping by the gap would turn into NaN.
    center = (fabsf(gap) < INF) & (count > 0.f) ? fmaf(gap, share, center) : center + other.center;
    count += other.count;
  }
  DEVICE float mean(int) const { return center; }
  DEVICE float deviation(int) const { return squares; }
};

// Adding -0 changes no float, not even a zero's sign.
struct Pick {
  float value = neutral();

  DEVICE static float neutral() { return -0.f; }
  template <int N, class Line> DEVICE void add(const float (&v)[N], const Line& line, i64 wanted) {
    const int offset = int(wanted) - line.index(0);
    if (u32(offset) > u32(line.index(N - 1) - line.index(0))) return;
    UNROLL for (int t = 0; t < N; ++t) {
      if (line.index(t) - line.index(0) == offset) value += v[t];
    }
  }
  DEVICE void merge(const Pick& other) { value += other.value; }
  DEVICE float pick(int length, i64 wanted) const {
    if (u64(wanted) >= u64(length)) __assertfail("index out of bounds", "fxfuse", 0, "gather or loss", 1);
    return value;
  }
};

// Edges are masked by position, because no padding value stays neutral through every activation.
template <class State, class T, int N, class Line, class... Operands>
DEVICE void accumulate(State& state, const T (&values)[N], const Line& line, Operands... operands) {
  T v[N];
  UNROLL for (int t = 0; t < N; ++t) v[t] = values[t];
  if (!line.whole()) {
    UNROLL for (int t = 0; t < N; ++t) v[t] = line.valid(t) ? v[t] : State::neutral();
  }
  state.add(v, line, operands...);
}

// The state of the lane whose number differs in the bits of `mask`.
template <class State> DEVICE State exchange(State state, int mask) {
  u32 words[sizeof(State) / 4];
  memcpy(words, &state, sizeof(State));
  UNROLL for (u32& word : words) word = __shfl_xor_sync(~0u, word, mask);
  memcpy(&state, words, sizeof(State));
  return state;
}

// What the matmul leaves for a later kernel to merge: `slots` states for each of `length` results.
template <class State> struct Partials {
  State* data;
  Divisor slots;
  u32 length;

  DEVICE State& at(int slot, int position) const { return data[u64(u32(slot)) * length + u32(position)]; }
};

}  // namespace fxfuse
