// Makes the copies that a scaled product reads; see scaled.cuh. A team of threads owns all that shares a scale.
//
// A row of the copy has 32 high parts, then their 32 low parts, and so on, with zeros to fill the last stretch.
// Within each 8 the order is 0 4 1 5 2 6 3 7, which is how a thread's float32 fragments of A pair up.
#pragma once
#include "scaled.cuh"
#include "sweep.cuh"

namespace fxfuse {

// A thread takes runs of 8 elements. `from` is [length, depth].
template <bool ALIGNED>
DEVICE void load_run(float (&x)[8], const Tensor<float, ALIGNED>& from, int row, int k, int depth) {
  if (ALIGNED && k + 8 <= depth) {
    const Packet<float, 8> packet = from.template packet<8>(row, k);
    UNROLL for (int e = 0; e < 8; ++e) x[e] = packet[e];
  } else {
    UNROLL for (int e = 0; e < 8; ++e) x[e] = k + e < depth ? from.at(row, k + e) : 0.f;
  }
}

DEVICE void store_run(const float (&x)[8], float up, const Tensor<float, true>& to, int row, int k) {
  const Parts p[4] = {parts(x[0], x[4], up), parts(x[1], x[5], up), parts(x[2], x[6], up), parts(x[3], x[7], up)};
  uint4* const high = reinterpret_cast<uint4*>(&to.at(row, k / 32 * 32)) + k % 32 / 8;
  high[0] = {p[0].high, p[1].high, p[2].high, p[3].high};
  high[4] = {p[0].low, p[1].low, p[2].low, p[3].low};
}

// For A. The main loop would otherwise do this anew for every tile that reads the stretch.
template <class Members>
DEVICE void scale_stretch(const Members& team, const Tensor<float, true>& from, const Tensor<float, true>& to,
                          const Tensor<bf16>& tops, int depth) {
  const int k = team.column * STRETCH + team.member * 8;
  float x[8], largest = 0.f;
  follow_previous_kernel();
  load_run(x, from, team.row, k, depth);
  UNROLL for (float element : x) largest = fmaxf(largest, fabsf(element));
  const u32 top = rounded_up(team.combine(Max{largest}).best) >> 16;
  if (!team.present) return;
  store_run(x, unpack<bf16>(Powers(top).up, 0), to, team.row, k);
  if (team.member == 0) tops.at(team.row, team.column) = {u16(top)};
}

// For B. A thread holds RUNS runs, so short rows are read once.
template <int SIZE, int THREADS, bool INTERLEAVED, bool ALIGNED>
DEVICE void scale_row(const Team<SIZE, THREADS, INTERLEAVED>& team, const Tensor<float, ALIGNED>& from,
                      const Tensor<float, true>& to, Scales scales, int depth, int* failed) {
  constexpr int RUNS = 4, STEP = SIZE * RUNS * 8;
  float runs[RUNS][8];
  const auto start = [&](int first, int run) { return first + (run * SIZE + team.member) * 8; };
  const auto load = [&](int first) INLINE {
    UNROLL for (int run = 0; run < RUNS; ++run) load_run(runs[run], from, team.row, start(first, run), depth);
  };
  follow_previous_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) *failed = 0;

  Max top{0.f}, risk{0.f};
  int first = 0;
  ROLLED for (;; first += STEP) {
    load(first);
    UNROLL for (const auto& run : runs) {
      UNROLL for (float x : run) top.merge({fabsf(x)});
    }
    if (first + STEP >= depth) break;
  }
  const Powers powers(__float_as_uint(team.combine(top).best) >> 16);
  const float up = unpack<bf16>(powers.up, 0);

  ROLLED for (;; load(first -= STEP)) {
    UNROLL for (int run = 0; run < RUNS; ++run) {
      const auto& x = runs[run];
      Sum half_stretch;
      UNROLL for (float element : x) {
        const float size = fabsf(element * up);
        half_stretch.value += fmaf(size, 0x1p-18f, element != 0.f && size < FAINT ? 0x1p-4f : 0.f);
      }
      risk.merge({2 * team.template combine<4>(half_stretch).value});
      const int k = start(first, run);
      if (team.present && k / STRETCH * STRETCH < depth) store_run(x, up, to, team.row, k);
    }
    if (first == 0) break;
  }
  const u32 both = lower_halves(powers.down, pack<bf16>(team.combine(risk).best * 1.02f, 0.f));
  if (team.present && team.member == 0) scales.data[team.sample * scales.sample_stride + team.row] = both;
}

}  // namespace fxfuse
