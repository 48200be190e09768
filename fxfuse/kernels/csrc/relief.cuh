// How the sums of a helper reach the owner of a tile; see scheduler.cuh. Each warp hands its accumulators to the same
// warp of the owner, through global memory. The owner adds them in a fixed order, so the same call gives the same bits.
#pragma once
#include "ptx.cuh"
#include "scheduler.cuh"

namespace fxfuse {

// Both have a place for each warp of each job. The flags are zeros at first.
struct Relief {
  float4* sums;
  u32* flags;
};

template <class G> struct Handover {
  static constexpr int QUADS = G::SLABS * G::WIDTH / 8;
  static constexpr u32 READY = G::REDOES ? 2 : 1;  // a kernel that redoes a call finds the flags of the first try
  float4* sums;
  u32* flag;

  DEVICE Handover(const Relief& relief, u32 job, int rank, int warp) {
    const u32 place = (job * G::MULTICAST + rank) * 8 + warp;
    sums = relief.sums + u64(place) * QUADS * 32 + threadIdx.x % 32, flag = relief.flags + place;
  }

  DEVICE void give(typename G::Accumulators& acc) const {
    UNROLL for (int q = 0; q < QUADS; ++q) {
      const float* const v = G::quad(acc, q);
      __stcg(sums + q * 32, float4{v[0], v[1], v[2], v[3]});
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) store_release(flag, READY);
  }

  DEVICE void take(typename G::Accumulators& acc) const {
    while (load_acquire(flag) != READY) {}
    UNROLL for (int q = 0; q < QUADS; ++q) G::add_quad(acc, q, __ldcg(sums + q * 32));
  }
};

}  // namespace fxfuse
