// Hopper's main loops: one warpgroup multiplies `blocks` >= 1 bays of the ring into its accumulators, and calls
// `issued` once the tensor cores have the last of them.
//
// They are do-while loops, and not unrolled, because a path around the loop makes ptxas serialise every wgmma.
#pragma once
#include "fragments.cuh"
#include "pipeline.cuh"
#include "scaled.cuh"
#include "split.cuh"
#include "wgmma.cuh"
#include "widen.cuh"

namespace fxfuse {

// Both operands come from shared memory. One bay's products run while the next one's are issued. FRESH overwrites
// the accumulators.
template <bool FRESH = false, class G, class Sums, class Issued>
DEVICE void multiply_shared(Sums& acc, Ring<G>& ring, int warpgroup, int blocks, Issued issued) {
  u32 previous = 0;
  int block = 0;
  ROLLED do {
    const Descriptor<G::A_K_MAJOR> a(ring.tile() + G::first_slab(warpgroup));
    const Descriptor<G::B_K_MAJOR> b(ring.tile() + G::A_BYTES);
    ring.await_full();
    wgmma_fence();
    UNROLL for (int step = 0; step < STEPS; ++step) {
      UNROLL for (int slab = 0; slab < G::SLABS; ++slab) {
        wgmma<typename G::Operand, G::A_K_MAJOR, G::B_K_MAJOR>(acc[slab], a.at(step, slab * G::SLAB_STRIDE), b.at(step),
                                                               !FRESH || block > 0 || step > 0);
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (block > 0) ring.release(previous);
    previous = ring.bay;
    ring.advance();
  } while (++block < blocks);
  issued();
  wgmma_wait<0>();
  ring.release(previous);
  UNROLL for (auto& slab : acc) {
    UNROLL for (auto& x : slab) pin(x);
  }
}

// Sums of int8 products are exact, and only then become floats.
template <class G, class Issued>
DEVICE void multiply_integers(typename G::Accumulators& acc, Ring<G>& ring, int warpgroup, int blocks, Issued issued) {
  u32 sums[G::SLABS][G::WIDTH / 2] = {};
  multiply_shared(sums, ring, warpgroup, blocks, issued);
  UNROLL for (int slab = 0; slab < G::SLABS; ++slab) {
    UNROLL for (int e = 0; e < G::WIDTH / 2; ++e) acc[slab][e] = int(sums[slab][e]);
  }
}

// The tensor cores truncate as they accumulate, in fp8 to about 14 bits. So every few bays their sum moves to `acc` by
// a rounding add.
template <class G>
DEVICE void multiply_promoted(typename G::Accumulators& acc, Ring<G>& ring, int warpgroup, int blocks) {
  typename G::Accumulators recent = {};
  ROLLED do {
    multiply_shared<true>(recent, ring, warpgroup, G::PROMOTE_EVERY > 1 ? min(blocks, G::PROMOTE_EVERY) : 1, [] {});
    UNROLL for (int slab = 0; slab < G::SLABS; ++slab) {
      UNROLL for (int e = 0; e < G::WIDTH / 2; ++e) acc[slab][e] += recent[slab][e];
    }
  } while ((blocks -= G::PROMOTE_EVERY) > 0);
}

// A is widened in registers. While one warpgroup widens, the other has the tensor cores.
template <class G>
DEVICE void multiply_widened(typename G::Accumulators& acc, Ring<G>& ring, int warpgroup, int blocks) {
  using Operand = typename G::Operand;
  static_assert(G::A_K_MAJOR && G::B_K_MAJOR && !G::PINGPONG);
  ROLLED do {
    u32 a[G::SLABS][STEPS][4];
    ring.await_full();
    UNROLL for (int slab = 0; slab < G::SLABS; ++slab) {
      const u32 from = ring.tile() + G::first_slab(warpgroup) + slab * G::SLAB_STRIDE;
      UNROLL for (int step = 0; step < STEPS; ++step) {
        load_widened<typename G::Narrow, Operand>(a[slab][step], from, step);
        UNROLL for (u32& word : a[slab][step]) pin(word);
      }
    }
    const Descriptor<true> b(ring.tile() + G::A_BYTES);
    wgmma_fence();
    UNROLL for (int step = 0; step < STEPS; ++step) {
      UNROLL for (int slab = 0; slab < G::SLABS; ++slab) wgmma<Operand>(acc[slab], a[slab][step], b.at(step), true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    ring.release(ring.bay);
    ring.advance();
  } while (--blocks > 0);
  UNROLL for (auto& slab : acc) {
    UNROLL for (float& x : slab) pin(x);
  }
}

// A is split in registers, so it is never copied; B arrives split. The warpgroups alternate, and sums are promoted, as
// above.
template <class G> DEVICE void multiply_split(typename G::Accumulators& acc, Ring<G>& ring, int warpgroup, int blocks) {
  constexpr int PROMOTE_EVERY = 2;
  typename G::Accumulators recent = {};
  ROLLED do {
    int block = 0;
    ROLLED do {
      u32 high[G::SLABS][STEPS][4], corrections[G::SLABS][STEPS][4];
      ring.await_full();
      UNROLL for (int slab = 0; slab < G::SLABS; ++slab) {
        UNROLL for (int step = 0; step < STEPS; ++step) {
          u32 words[4];
          load_a<4, G::A_K_MAJOR>(words, ring.tile() + G::first_slab(warpgroup) + slab * G::SLAB_STRIDE, step);
          UNROLL for (int e = 0; e < 4; ++e) {
            const Halves halves = split<true>(__uint_as_float(words[e]));
            pin(high[slab][step][e] = halves.high);
            pin(corrections[slab][step][e] = halves.corrections);
          }
        }
      }
      const Descriptor<true> b(ring.tile() + G::A_BYTES);
      wgmma_fence();
      UNROLL for (int step = 0; step < STEPS; ++step) {
        UNROLL for (int slab = 0; slab < G::SLABS; ++slab) {
          wgmma<bf16>(recent[slab], corrections[slab][step], b.at(step, G::B_BYTES), block > 0 || step > 0);
        }
      }
      wgmma_fence();  // needed between instructions of different shapes
      UNROLL for (int step = 0; step < STEPS; ++step) {
        UNROLL for (int slab = 0; slab < G::SLABS; ++slab) {
          wgmma<tf32>(recent[slab], high[slab][step], b.at(step), true);
        }
      }
      wgmma_commit();
      wgmma_wait<0>();
      ring.release(ring.bay);
      ring.advance();
    } while (++block < min(blocks, PROMOTE_EVERY));
    UNROLL for (int slab = 0; slab < G::SLABS; ++slab) {
      UNROLL for (int e = 0; e < G::WIDTH / 2; ++e) {
        pin(recent[slab][e]);
        acc[slab][e] += recent[slab][e];
      }
    }
  } while ((blocks -= PROMOTE_EVERY) > 0);
}

// The `step`th high or low parts of a stretch, in a scaled copy. A bay has two steps of high parts, then their low.
DEVICE u64 scaled_parts(const u32 (&tiles)[2], int offset, int step, bool low) {
  return Descriptor<true>(tiles[step / 2] + offset).at(step % 2 + 2 * low);
}

// Issues the three float16 products of a stretch, which lies in two bays. `a(step, low)` gives A's parts.
template <class G, class A> DEVICE void issue_stretch(float (&sums)[G::WIDTH / 2], const u32 (&tiles)[2], A a) {
  static_assert(G::SLABS == 1 && !G::PINGPONG && G::BAYS >= 4 && STRETCH == 2 * G::BLOCK_K);
  const auto b = [&](int step, bool low) { return scaled_parts(tiles, G::A_BYTES, step, low); };
  wgmma_fence();
  UNROLL for (int step = 0; step < STEPS; ++step) {  // first, while the sum is too small for truncation to matter
    wgmma<f16>(sums, a(step, true), b(step, false), step > 0);
    wgmma<f16>(sums, a(step, false), b(step, true), true);
  }
  UNROLL for (int step = 0; step < STEPS; ++step) wgmma<f16>(sums, a(step, false), b(step, false), true);
  wgmma_commit();
}

template <int SIZE> DEVICE void promote_stretch(float (&acc)[SIZE], const float (&sums)[SIZE], Powers powers) {
  UNROLL for (int e = 0; e < SIZE; ++e) acc[e] = fmaf(sums[e], unpack<bf16>(powers.down, e / 2 % 2), acc[e]);
}

// As `multiply_split`, but in three float16 products, a stretch at a time. Returns whether the thread's elements pass
// the guard. Shared memory is so busy that a barrier or a load takes hundreds of cycles, so the next stretch's begin
// while the tensor cores work; there are registers for half of its loads.
template <class G>
DEVICE bool multiply_scaled(float (&acc)[G::WIDTH / 2], Ring<G>& ring, int warpgroup, int blocks, Guard<G> guard) {
  float sums[G::WIDTH / 2] = {};
  u32 words[2 * STEPS][4];
  Powers powers(0);
  const auto await = [&]() INLINE { ring.await_full(), ring.next().await_full(); };
  const auto load = [&](int half, u32 bay) INLINE {
    const u32 slab = ring.tile(bay) + G::first_slab(warpgroup);
    UNROLL for (int step = 0; step < STEPS; ++step) load_a<4, G::A_K_MAJOR>(words[half * STEPS + step], slab, step);
  };

  await(), load(0, ring.bay), load(1, ring.next().bay);
  ROLLED do {
    u32 bays[2], high[STEPS][4], low[STEPS][4];
    UNROLL for (u32& bay : bays) bay = ring.bay, ring.advance();
    const u32 tops = tops_of(words);
    promote_stretch(acc, sums, powers);  // the one before, while the loads and shuffles are in flight
    powers = Powers(tops);
    guard.note(tops);
    UNROLL for (int step = 0; step < STEPS; ++step) {
      UNROLL for (int e = 0; e < 4; ++e) {
        const u32* const pair = words[2 * step + e / 2] + e % 2;
        const Parts both = parts(__uint_as_float(pair[0]), __uint_as_float(pair[2]), unpack<bf16>(powers.up, e % 2));
        pin(high[step][e] = both.high), pin(low[step][e] = both.low);
      }
    }
    issue_stretch<G>(sums, {ring.tile(bays[0]), ring.tile(bays[1])},
                     [&](int step, bool is_low) -> auto& { return (is_low ? low : high)[step]; });

    // The last stretch is loaded again, for nothing: a branch around the loads would keep the old words in registers.
    const bool more = (blocks -= 2) > 0;
    if (more) await();
    load(0, more ? ring.bay : bays[0]);
    wgmma_wait<0>();
    load(1, more ? ring.next().bay : bays[1]);
    ring.release(bays[0]), ring.release(bays[1]);
    UNROLL for (float& x : sums) pin(x);
    guard.witness(sums, powers);
  } while (blocks > 0);
  promote_stretch(acc, sums, powers);
  return guard.finish(acc);
}

// The same sums, to the bit, from a copy of A that is scaled already.
template <class G>
DEVICE bool multiply_prescaled(float (&acc)[G::WIDTH / 2], Ring<G>& ring, int warpgroup, int blocks, Guard<G> guard,
                               StoredTops stored) {
  float sums[G::WIDTH / 2] = {};
  ROLLED do {
    u32 bays[2], tiles[2];
    const u32 tops = stored.next(blocks > 2);
    UNROLL for (int b = 0; b < 2; ++b) ring.await_full(), bays[b] = ring.bay, tiles[b] = ring.tile(), ring.advance();
    issue_stretch<G>(sums, tiles, [&](int step, bool low) {
      return scaled_parts(tiles, G::first_slab(warpgroup), step, low);
    });
    wgmma_wait<0>();
    ring.release(bays[0]), ring.release(bays[1]);
    UNROLL for (float& x : sums) pin(x);
    promote_stretch(acc, sums, Powers(tops));
    guard.note(tops), guard.witness(sums, Powers(tops));
  } while ((blocks -= 2) > 0);
  return guard.finish(acc);
}

}  // namespace fxfuse
