// The matmul kernel for sm_80 and later, and for operands that TMA refuses: two warpgroups that both load with
// cp.async and multiply with mma.sync. Bays and accumulators are laid out as on Hopper, so it takes the same
// epilogues as gemm.cuh.
#pragma once
#include "fragments.cuh"
#include "patches.cuh"
#include "reductions.cuh"
#include "split.cuh"

namespace fxfuse {

constexpr int PORTABLE_THREADS = 2 * WARPGROUP_THREADS;

// [length, K] if it is K-major, and otherwise [K, length].
template <class T, bool ALIGNED> struct Matrix : Tensor<T, ALIGNED> {
  int rows, columns;

  DEVICE const Matrix& of(int) const { return *this; }  // all samples share one that is not Batched
};

template <class G, class Scratch> struct SharedMemory {
  char bays[G::BAYS * G::BAY_BYTES];
  Scratch scratch[2];
};

// Copies LENGTH positions of one block of K, with zeros past the edges. Unaligned rows pass through registers.
template <class G, bool K_MAJOR, int LENGTH, class T, bool ALIGNED>
DEVICE void copy_block(u32 to, const Matrix<T, ALIGNED>& from, int position, int k) {
  constexpr int COUNT = 16 / sizeof(T), LINES = PORTABLE_THREADS / 8;
  const int unit = threadIdx.x % 8;
  UNROLL for (int first = 0; first < LENGTH; first += LINES) {
    const int line = first + threadIdx.x / 8;
    if (LENGTH % LINES && line >= LENGTH) break;
    const int row = K_MAJOR ? position + line : k + line % G::BLOCK_K;
    const int column = (K_MAJOR ? k : position + line / G::BLOCK_K * G::BLOCK_K) + unit * COUNT;
    const int count = row < from.rows ? min(max(from.columns - column, 0), COUNT) : 0;
    if constexpr (ALIGNED) {
      copy_async(to + swizzled(line, unit), count ? &from.at(row, column) : from.data, count * sizeof(T));
    } else {
      T elements[COUNT];
      UNROLL for (int e = 0; e < COUNT; ++e) elements[e] = e < count ? from.at(row, column + e) : T{};
      uint4 words;
      memcpy(&words, elements, 16);
      *static_cast<uint4*>(__cvta_shared_to_generic(to + swizzled(line, unit))) = words;
    }
  }
}

// Copies the block of one term that starts at `k`.
template <class G, class A, class B> DEVICE void copy_bay(u32 bay, const A& a, const B& b, const Work& work, int k) {
  a.template each<G::A_PRODUCTS>([&](int p, const auto& matrix) INLINE {
    copy_block<G, G::A_K_MAJOR, G::CTA_I>(bay + p * G::CTA_I * 128, matrix.of(work.sample), work.corner.i, k);
  });
  constexpr int PARTS = G::SPLIT ? 2 : 1;  // a split B holds each block's high parts, then its corrections
  UNROLL for (int part = 0; part < PARTS; ++part) {
    b.template each<G::B_PRODUCTS>([&](int p, const auto& matrix) INLINE {
      copy_block<G, G::B_K_MAJOR, G::J>(bay + G::A_BYTES + part * G::B_BYTES + p * G::J * 128, matrix.of(work.sample),
                                        work.corner.j, k * PARTS + part * G::BLOCK_K);
    });
  }
}

template <class G> DEVICE void multiply_bay(typename G::Accumulators& acc, u32 bay, int warpgroup) {
  using T = typename G::Operand;
  UNROLL for (int step = 0; step < STEPS; ++step) {
    u32 a[G::SLABS][4], b[4];
    UNROLL for (int slab = 0; slab < G::SLABS; ++slab) {
      load_a<sizeof(T), G::A_K_MAJOR>(a[slab], bay + G::first_slab(warpgroup) + slab * G::SLAB_STRIDE, step);
      if constexpr (same<T, tf32>) round_to_tf32(a[slab]);
    }
    UNROLL for (int j = 0; j < G::WIDTH; j += 16) {
      load_b<G::B_K_MAJOR>(b, bay + G::A_BYTES, j, step);
      if constexpr (same<T, tf32>) round_to_tf32(b);
      UNROLL for (int slab = 0; slab < G::SLABS; ++slab) mma<T>(acc[slab] + j / 2, a[slab], b);
    }
  }
}

// Tensor cores truncate as they accumulate, so each bay's sum moves to `acc` by a rounding add.
template <class G> DEVICE void multiply_split_bay(typename G::Accumulators& acc, u32 bay, int warpgroup) {
  UNROLL for (int slab = 0; slab < G::SLABS; ++slab) {
    u32 high[STEPS][4], corrections[STEPS][4], b[4];
    UNROLL for (int step = 0; step < STEPS; ++step) {
      load_a<4, G::A_K_MAJOR>(high[step], bay + G::first_slab(warpgroup) + slab * G::SLAB_STRIDE, step);
      UNROLL for (int e = 0; e < 4; ++e) {
        const Halves halves = split<true>(__uint_as_float(high[step][e]));
        high[step][e] = halves.high, corrections[step][e] = halves.corrections;
      }
    }
    UNROLL for (int j = 0; j < G::WIDTH; j += 16) {
      float recent[8] = {};
      UNROLL for (int step = 0; step < STEPS; ++step) {
        load_b<true>(b, bay + G::A_BYTES + G::B_BYTES, j, step);
        mma<bf16>(recent, corrections[step], b);
      }
      UNROLL for (int step = 0; step < STEPS; ++step) {
        load_b<true>(b, bay + G::A_BYTES, j, step);
        mma<tf32>(recent, high[step], b);
      }
      UNROLL for (int e = 0; e < 8; ++e) acc[slab][j / 2 + e] += recent[e];
    }
  }
}

// The Sides of the terms are of matrices.
template <class G, class Scratch, class Terms, class Epilogue>
DEVICE void gemm(const Problem& problem, Terms terms, Epilogue epilogue) {
  static_assert(!G::PINGPONG && G::MULTICAST == 1 && !G::DIVIDED_K && G::ROW_CTAS == 1 && G::STORE_PATCHES == 0 &&
                G::STREAMS == 0);
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<SharedMemory<G, Scratch>*>(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;
  const auto address = [&](u32 bay) { return shared_address(shared.bays) + bay * G::BAY_BYTES; };
  follow_previous_kernel();

  // The loads run BAYS - 1 blocks ahead, from one tile into the next, so they are in flight during an epilogue.
  const Scheduler<G> scheduler(problem);
  u32 next_tile = scheduler.first_tile, bay = 0;
  Work next = scheduler.work(next_tile);  // what is left of it to load
  const auto load = [&](u32 to) INLINE {
    terms([&](auto a, auto b, int first, int end) INLINE {
      if (!scheduler.exists(next_tile) || next.first_block < first || next.first_block >= end) return;
      copy_bay<G>(address(to), a, b, next, (next.first_block - first) * G::BLOCK_K);
    });
    commit_copies();
    if (++next.first_block >= next.end_block) next = scheduler.work(next_tile += scheduler.stride);
  };
  ROLLED for (int s = 0; s < G::BAYS - 1; ++s) load(s);

  Own none{};
  scheduler.each_part(warpgroup, [&](const Work& work, u32) INLINE {
    Tile<G> tile(problem, work, warp, none);
    epilogue(tile, shared.scratch[warpgroup], [&]() INLINE {
      ROLLED for (int block = work.first_block; block < work.end_block; ++block) {
        await_copies<G::BAYS - 2>();
        __syncthreads();  // this bay has landed, and every warp has left the one before it
        load(bay ? bay - 1 : G::BAYS - 1);
        if constexpr (G::SPLIT) multiply_split_bay<G>(tile.acc, address(bay), warpgroup);
        else multiply_bay<G>(tile.acc, address(bay), warpgroup);
        bay = bay + 1 < G::BAYS ? bay + 1 : 0;
      }
      return true;
    });
  });
}

}  // namespace fxfuse
