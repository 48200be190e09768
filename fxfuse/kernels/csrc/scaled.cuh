// float32 as three float16 products:  a * b = hi(a) * hi(b) + hi(a) * lo(b) + lo(a) * hi(b),  where hi rounds to
// float16, and lo rounds the rest. That keeps 22 bits, but only within float16's range. So each row of B, and each row
// of A in each STRETCH of K, is first scaled by the power of two that puts its largest element, its `top`, near 2^14.
//
// An element under 2^-3 is then FAINT: its lo is subnormal, so it is off by up to 2^-25, however small it is itself.
// With B scaled and A not, that costs an element of the product at most
//
//     sum over stretches of  top * (2^-39 * sum of |b| + 2^-25 * count of faint b)  <=  2^-21 * (sum of tops) * risk
//
// where the tops are those of A's row, and `risk` belongs to B's. The Guard holds this against the sum of |a * b| over
// that same element's terms, which is what the error of any float32 product is measured by. It needs only a lower bound
// of that sum, and takes the greater of two: the result's magnitude, and, since that may cancel by chance, the
// magnitudes of some stretches' own sums, added up.
//
// If any element fails, the kernels that follow compute the whole call again, with the split of split.cuh.
#pragma once
#include "ptx.cuh"
#include "scheduler.cuh"

namespace fxfuse {

constexpr int STRETCH = 64;
constexpr float FAINT = 0x1p-3f;

// Of pairs of bf16 magnitudes. nvcc's host pass reads a constructor's initialisers, and knows no intrinsic.
DEVICE u32 larger_halves(u32 a, u32 b) { return __vmaxu2(a, b); }

// The powers of two for two rows, as pairs of bf16, from the upper halves of their largest magnitudes.
struct Powers {
  u32 down, up;  // `up` scales a row, and `down` undoes it. Neither is ever subnormal.

  DEVICE explicit Powers(u32 tops)
      : down(larger_halves(tops & 0x7f807f80, 15 * 0x00800080) - 14 * 0x00800080), up(254 * 0x00800080 - down) {}
};
DEVICE u32 lower_halves(u32 first, u32 second) { return __byte_perm(first, second, 0x5410); }
DEVICE u32 upper_halves(u32 first, u32 second) { return __byte_perm(first, second, 0x7632); }
// Of two adjacent floats, as a pair of bf16, rounded down.
DEVICE u32 magnitudes(const float* x) {
  return upper_halves(__float_as_uint(x[0]), __float_as_uint(x[1])) & 0x7fff7fff;
}

// A magnitude whose upper half is rounded up.
DEVICE u32 rounded_up(float size) { return __float_as_uint(size) + 0xffff; }

// The largest magnitudes of a thread's two rows in a stretch of A, as `load_a` gives it: a pair of bf16, rounded up.
template <int STEPS> DEVICE u32 tops_of(const u32 (&words)[STEPS][4]) {
  float largest[4];
  UNROLL for (int step = 0; step < STEPS; ++step) {
    UNROLL for (int e = 0; e < 4; ++e) {
      const float size = fabsf(__uint_as_float(words[step][e]));
      largest[e] = step ? fmaxf(largest[e], size) : size;
    }
  }
  u32 both = upper_halves(rounded_up(fmaxf(largest[0], largest[2])), rounded_up(fmaxf(largest[1], largest[3])));
  UNROLL for (int lane = 1; lane <= 2; lane *= 2) both = larger_halves(both, __shfl_xor_sync(~0u, both, lane));
  return both;
}

// Two elements' hi and lo, as pairs of float16.
struct Parts { u32 high, low; };
DEVICE Parts parts(float first, float second, float up) {
  const float x = first * up, y = second * up;
  const u32 high = pack<f16>(x, y);
  return {high, pack<f16>(x - unpack<f16>(high, false), y - unpack<f16>(high, true))};
}

// For each row of one of B's operands, a pair of bf16: its `down`, then its `risk`, rounded up.
struct Scales {
  u32* data;
  i64 sample_stride;
};

// What the kernels of a scaled product, and those that may redo it, share.
struct Verdict {
  int* failed;
  Scales scales[2];            // of B's products
  Batched<Tensor<bf16>> tops;  // if PRESCALED, for each row and stretch of A
};

// The tops of a thread's two rows, stretch by stretch. Past the edge they are zeros, as those rows are.
struct StoredTops {
  const bf16* first;
  int second, room;  // how far on the second row's lie, and the rows from the first to the edge
  u32 coming[2];

  DEVICE StoredTops(const Verdict& verdict, const Work& work, int length) {
    const int row = work.corner.i + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    first = &verdict.tops.of(work.sample).at(row, 0) + work.first_block / 2;
    second = 8 * verdict.tops.first.row_stride, room = length - row;
    load(true);
  }
  // If there are `more`, those of the stretch after are loaded now, so that nothing waits for them.
  DEVICE u32 next(bool more) {
    const u32 both = lower_halves(coming[0], coming[1]);
    return ++first, load(more), both;
  }

 private:
  DEVICE void load(bool due) {
    UNROLL for (int r = 0; r < 2; ++r) coming[r] = due && 8 * r < room ? first[r * second].bits : 0;
  }
};

// One warp's guard for one tile. A thread has two rows of the accumulators, and pairs of columns that are 8 apart.
template <class G> struct Guard {
  static constexpr int PAIRS = G::WIDTH / 8;
  u32 downs[PAIRS / 8], risks[PAIRS / 8];  // of pairs of columns, dealt out to the lanes
  u32 sizes[PAIRS][2] = {};                // for each element, in bf16: the magnitudes of the witnessed sums
  float tops[2] = {};
  int gap, due = 1;  // in stretches: between two witnesses, and until the next

  DEVICE Guard(const Verdict& verdict, const Work& work, int length) {
    // A longer sum has more to witness, since its tops add up to more.
    for (gap = 1; gap < 8 && work.blocks() * 9 >= 32 * (gap + 1) * (gap + 1);) ++gap;
    UNROLL for (int group = 0; group < PAIRS / 8; ++group) {
      const Scales& scales = verdict.scales[group * 64 / G::J];
      const int j = work.corner.j + group * 64 % G::J + threadIdx.x % 32 * 2;
      const u32* const pair = scales.data + work.sample * scales.sample_stride + j;
      const u32 even = j < length ? __ldcg(pair) : 0, odd = j + 1 < length ? __ldcg(pair + 1) : 0;
      downs[group] = lower_halves(even, odd), risks[group] = upper_halves(even, odd);
    }
  }

  // Takes note of the tops that a stretch is scaled by.
  DEVICE void note(u32 both) {
    UNROLL for (int row = 0; row < 2; ++row) tops[row] += unpack<bf16>(both, row);
  }

  // Takes note of a stretch's sums. That adds a fifth to its time, so a long sum does it for only some.
  DEVICE void witness(const float (&sums)[4 * PAIRS], Powers powers) {
    if (--due) return;
    due = gap;
    const u32 down[2] = {lower_halves(powers.down, powers.down), upper_halves(powers.down, powers.down)};
    UNROLL for (int e = 0; e < 4 * PAIRS; e += 2) {
      sizes[e / 4][e / 2 % 2] = fma_pairs(magnitudes(sums + e), down[e / 2 % 2], sizes[e / 4][e / 2 % 2]);
    }
  }

  // Undoes B's scales, and says whether this thread's elements pass. An infinity or a NaN in an operand fails, as do
  // tops so large that `acc` could overflow.
  DEVICE bool finish(float (&acc)[4 * PAIRS]) const {
    const u32 minus_tops[2] = {pack<bf16>(-tops[0], -tops[0]), pack<bf16>(-tops[1], -tops[1])};
    u32 slack = 0;  // it stays +0 unless a size falls short, by however little, or is NaN
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
      const int holder = pair % 8 * 4 + threadIdx.x % 4;
      const u32 down = __shfl_sync(~0u, downs[pair / 8], holder), risk = __shfl_sync(~0u, risks[pair / 8], holder);
      UNROLL for (int row = 0; row < 2; ++row) {
        const u32 size = larger_halves(sizes[pair][row], magnitudes(acc + 4 * pair + 2 * row));
        slack = min_pairs(slack, fma_pairs(minus_tops[row], risk, size));
      }
      UNROLL for (int e = 0; e < 4; ++e) acc[4 * pair + e] *= unpack<bf16>(down, e % 2);
    }
    return slack == 0 && tops[0] + tops[1] < 0x1p100f;
  }
};

}  // namespace fxfuse
