// Hopper's matmul kernel: persistent CTAs of two consumer warpgroups and a producer.
//
// For each of its tiles a consumer calls `epilogue(tile, scratch, multiply)`. The epilogue asks for its inputs, calls
// `multiply()`, and, if that returns true, finishes the tile. `scratch` is the warpgroup's own shared memory.
#pragma once
#include "mainloop.cuh"
#include "patches.cuh"
#include "relief.cuh"
#include "rows.cuh"

namespace fxfuse {

constexpr int GEMM_THREADS = 3 * WARPGROUP_THREADS;

// Beside the ring's: one for each patch of a stream, and two for what the cluster sends each warpgroup.
template <class G> constexpr int EPILOGUE_BARRIERS = 8 * STREAM_PATCHES<G> + 4;

template <class G, class Scratch> struct SharedMemory {
  char bays[G::BAYS * G::BAY_BYTES + 8 * WARP_PATCH_BYTES<G>];  // then the patches; both need 1024-byte alignment
  Scratch scratch[2];
  alignas(16) char barriers[Ring<G>::BARRIER_BYTES + 8 * EPILOGUE_BARRIERS<G>];
};

// Where K is divided, warpgroup g finishes its part of the tile in the CTA of rank g; returns whether this is that one.
// The other CTAs send their accumulators into its bays, now drained, and it adds them in order of rank.
template <class G>
DEVICE bool gather_sums(typename G::Accumulators& acc, const char* bays, u32 barrier, int warpgroup) {
  constexpr int QUADS = G::SLABS * G::WIDTH / 8, PART = QUADS * WARPGROUP_THREADS;
  const float4* const inbox = reinterpret_cast<const float4*>(bays) + threadIdx.x % WARPGROUP_THREADS;
  const int rank = cluster_rank(), senders = cluster_size() - 1;
  cluster_meet();
  if (rank != warpgroup) {
    const u32 to = shared_address(inbox + (rank - (rank > warpgroup)) * PART);
    UNROLL for (int q = 0; q < QUADS; ++q) {
      send_four_to(warpgroup, to + q * WARPGROUP_THREADS * sizeof(float4), G::quad(acc, q), barrier);
    }
    return false;
  }
  if (threadIdx.x % WARPGROUP_THREADS == 0) mbarrier_expect(barrier, senders * PART * sizeof(float4));
  mbarrier_wait_for_cluster(barrier, 0);
  ROLLED for (int sender = 0; sender < senders; ++sender) {
    UNROLL for (int q = 0; q < QUADS; ++q) G::add_quad(acc, q, inbox[sender * PART + q * WARPGROUP_THREADS]);
  }
  return true;
}

// The Sides of the terms are of tensor maps. `recalled` is an output whose first wave L2 will have dropped by the end.
template <class G, class Scratch, class Terms, class Epilogue>
DEVICE void gemm(const Problem& problem, Terms terms, Epilogue epilogue, const Verdict& verdict = {},
                 const Relief& relief = {}, const Routes& routes = {}, const Pace& pace = {},
                 const TensorMap<2>* recalled = nullptr) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<SharedMemory<G, Scratch>*>(memory);
  Ring<G> ring{shared_address(shared.bays), shared_address(shared.barriers)};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;  // the shuffle shows that it is uniform

  const Scheduler<G> scheduler(problem, G::DIVIDED_K ? cluster_size() : 1, G::DIVIDED_K ? cluster_rank() : 0, routes);

  const u32 barriers = ring.barriers + Ring<G>::BARRIER_BYTES;
  const u32 stream_barriers = barriers + 8 * (4 + warp * STREAM_PATCHES<G>);
  if (leads_warp()) {  // barriers are initialised one at a time, so the warps share them out
    if (warp < 4) mbarrier_init(barriers + 8 * warp, 1);
    UNROLL for (int p = 0; p < STREAM_PATCHES<G> && warp < 8; ++p) mbarrier_init(stream_barriers + 8 * p, 1);
    if (warp == 8) terms([](auto a, auto b, int, int) INLINE { tma_prefetch(a.first), tma_prefetch(b.first); });
    if (warp == 9) ring.initialize();
    publish_mbarriers();
  }
  __syncthreads();
  if constexpr (G::MULTICAST > 1 || (G::ROW_CTAS > 1 && !G::RELAYED)) cluster_meet();
  // Where the kernel before this one only clears its mailboxes or flags, the operands need not wait for it.
  // A paced producer does, as it uses the count that is cleared.
  if (!(G::RELAYED || G::HELPED) || G::REDOES || G::PACE > 0 || warpgroup < 2) follow_previous_kernel();
  if (G::REDOES && !__ldcg(verdict.failed)) return;

  if (warpgroup == 2) {
    release_registers<24>();
    if (warp == 8 && leads_warp()) {
      Pacer<G> pacer{pace};
      const auto load = [&](const Work& work) INLINE {
        terms([&](auto a, auto b, int first, int end) INLINE {
          load_term(ring, pacer, a, b, first, end, problem.policies, work, scheduler.rank);
        });
      };
      scheduler.each_tile(load);
      if constexpr (G::HELPED) scheduler.each_job(load);
      pacer.stop();
      if (recalled && scheduler.has_turn_after(0)) recall<G>(*recalled, scheduler.work(scheduler.first_tile).corner);
      // A neighbour may still arrive on this CTA's barriers, which must outlive that.
      for (int s = 0; G::MULTICAST > 1 && s < G::BAYS; ++s, ring.advance()) ring.await_empty();
    }
    if constexpr (G::DIVIDED_K) __syncwarp(), cluster_meet();  // that of gather_sums
  } else {
    claim_registers<240>();
    const u32 patches = ring.bays + G::BAYS * G::BAY_BYTES + warp * WARP_PATCH_BYTES<G>;
    Own own{patches, stream_barriers, barriers + 16 * warpgroup};
    const auto multiply = [&](typename G::Accumulators& acc, const Work& work, auto issued) INLINE {
      if constexpr (G::SCALED) {
        const Guard<G> guard(verdict, work, G::SWAPPED ? problem.m : problem.n);
        bool passes;
        if constexpr (G::PRESCALED) {
          const StoredTops tops(verdict, work, G::SWAPPED ? problem.n : problem.m);
          passes = multiply_prescaled(acc[0], ring, warpgroup, work.blocks(), guard, tops);
        } else {
          passes = multiply_scaled(acc[0], ring, warpgroup, work.blocks(), guard);
        }
        if (!passes) *verdict.failed = 1;
      } else if constexpr (G::SPLIT) {
        multiply_split(acc, ring, warpgroup, work.blocks());
      } else if constexpr (G::WIDENED) {
        multiply_widened(acc, ring, warpgroup, work.blocks());
      } else if constexpr (same<typename G::Operand, Bytes<i8, i8>>) {
        multiply_integers(acc, ring, warpgroup, work.blocks(), issued);
      } else if constexpr (G::PROMOTE_EVERY > 0) {
        multiply_promoted(acc, ring, warpgroup, work.blocks());
      } else {
        multiply_shared(acc, ring, warpgroup, work.blocks(), issued);
      }
    };
    // In ping-pong the warpgroups take turns at the tensor cores, so one's epilogue hides under the other's products.
    scheduler.each_part(warpgroup, [&](const Work& work, u32 turn) INLINE {
      Tile<G> tile(problem, work, warp, own);
      const auto pass_turn = [&] {
        if (G::PINGPONG && scheduler.has_turn_after(turn)) {
          barrier_arrive<2 * WARPGROUP_THREADS>(TURN_BARRIER + 1 - warpgroup);
        }
      };
      epilogue(tile, shared.scratch[warpgroup], [&] {
        if constexpr (G::PINGPONG) {
          ring.seek(scheduler.blocks_before(turn, work));
          if (turn > 0) barrier_sync<2 * WARPGROUP_THREADS>(TURN_BARRIER + warpgroup);
        }
        multiply(tile.acc, work, pass_turn);
        if (G::HELPED && work.job >= 0) {
          ROLLED for (int part = 0; part < problem.jobs_each; ++part) {
            Handover<G>(relief, work.job + part * scheduler.helped(), scheduler.rank, warp).take(tile.acc);
          }
        }
        if constexpr (G::DIVIDED_K) return gather_sums<G>(tile.acc, shared.bays, own.cluster_barriers, warpgroup);
        else return true;
      });
      ++own.tiles;
    });
    if constexpr (G::HELPED) {
      scheduler.each_job([&](Work work) INLINE {
        typename G::Accumulators acc = {};
        work.corner.i += warpgroup * G::I;
        multiply(acc, work, [] {});
        Handover<G>(relief, work.job, scheduler.rank, warp).give(acc);
      });
    }
    if constexpr (G::STORE_PATCHES > 0) await_tma_stores<0>();
  }
}

}  // namespace fxfuse
