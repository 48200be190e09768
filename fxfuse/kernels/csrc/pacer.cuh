// Keeps the CTAs of a long kernel in step. Left alone they drift apart, until L2 drops a block before all who share it
// have read it. So every PACE blocks the producers wait for each other.
//
// No result depends on this. Once a CTA has no more to load, or has waited too long, nobody waits again: the others may
// not even have started, if another kernel holds their multiprocessors.
#pragma once
#include "types.cuh"

namespace fxfuse {

struct Pace { u32* arrivals; };  // zero at first

template <class G> struct Pacer : Pace {
  static constexpr int PATIENCE = 128;  // reads of about half a microsecond
  u32 blocks = 0;

  DEVICE void before_block() {
    if constexpr (G::PACE > 0) {
      if (blocks % G::PACE == 0 && blocks > 0) meet(blocks / G::PACE * gridDim.x);
      ++blocks;
    }
  }
  DEVICE void stop() const {
    if constexpr (G::PACE > 0) atomicOr(arrivals, 1u << 31);
  }

 private:
  DEVICE void meet(u32 wanted) const {
    int reads = 0;
    ROLLED for (u32 seen = atomicAdd(arrivals, 1) + 1; seen < wanted; seen = *static_cast<volatile u32*>(arrivals)) {
      if (++reads == PATIENCE) return stop();
    }
  }
};

}  // namespace fxfuse
