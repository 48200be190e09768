// Hopper's main loops: one warpgroup multiplies `blocks` >= 1 bays of the ring into its accumulators, and calls
// `issued` once the tensor cores have the last of them.
//
// They are do-while loops, and not unrolled, because a path around the loop makes ptxas serialise every wgmma.
#pragma once
#include "fragments.cuh"
#include "pipeline.cuh"
#include "split.cuh"
#include "wgmma.cuh"

namespace fxfuse {

// Both operands come from shared memory. One bay's products run while the next one's are issued.
template <class G, class Issued>
DEVICE void multiply_shared(typename G::Accumulators& acc, Ring<G>& ring, int warpgroup, int blocks, Issued issued) {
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
                                                               true);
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
    UNROLL for (float& x : slab) pin(x);
  }
}

// A is split in registers, so it is never copied; B arrives split. While one warpgroup splits, the other has the
// tensor cores. These truncate as they accumulate, so every few bays their sum moves to `acc` by a rounding add.
template <class G, class Issued>
DEVICE void multiply_split(typename G::Accumulators& acc, Ring<G>& ring, int warpgroup, int blocks, Issued issued) {
  constexpr int PROMOTE_EVERY = 4;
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
  issued();
}

}  // namespace fxfuse
