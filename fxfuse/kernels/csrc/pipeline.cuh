// A ring of bays in shared memory. One thread fills them through TMA, and the consumer warps drain them.
#pragma once
#include "pacer.cuh"
#include "ptx.cuh"
#include "scheduler.cuh"

namespace fxfuse {

template <class G> struct Ring {
  static constexpr int BARRIER_BYTES = 16 * G::BAYS;
  u32 bays, barriers;
  u32 bay = 0, phase = 0;

  DEVICE u32 tile(u32 s) const { return bays + s * G::BAY_BYTES; }
  DEVICE u32 tile() const { return tile(bay); }
  DEVICE u32 full(u32 s) const { return barriers + 16 * s; }
  DEVICE u32 empty(u32 s) const { return barriers + 16 * s + 8; }

  DEVICE void initialize() const {
    for (int s = 0; s < G::BAYS; ++s) {
      mbarrier_init(full(s), 1);
      mbarrier_init(empty(s), 4 * G::WARPGROUPS * G::MULTICAST);  // each warp that reads what this CTA loads
    }
  }
  DEVICE void advance() {
    if (++bay == G::BAYS) bay = 0, phase ^= 1;
  }
  DEVICE Ring next() const {
    Ring later = *this;
    return later.advance(), later;
  }
  DEVICE void seek(u32 blocks) { bay = blocks % G::BAYS, phase = blocks / G::BAYS & 1; }

  DEVICE void await_full() const { mbarrier_wait(full(bay), phase); }
  DEVICE void await_empty() const { mbarrier_wait(empty(bay), phase ^ 1); }
  DEVICE void release(u32 s) const {
    const int lane = threadIdx.x % 32;
    if (lane >= G::MULTICAST) return;
    if constexpr (G::MULTICAST == 1) mbarrier_arrive(empty(s));
    else mbarrier_arrive_in(lane, empty(s));
  }
};

// TMA takes longer to fill a row with zeros than to load one, so a CTA at the edge would hold up the whole product.
// A Trimmed operand is therefore read no further than its `length`. The rest of the bay keeps whatever it held, which
// reaches only the elements past the product's edge.
template <int RANK> struct Trimmed {
  const TensorMap<RANK>& whole;
  const TensorMap<RANK>& last;  // if K-major, its box has only the rows that whole boxes leave over
  int length;
};
template <int RANK> DEVICE Trimmed<RANK> trim(const TensorMap<RANK>& whole, const TensorMap<RANK>& last, int length) {
  return {whole, last, length};
}
template <int RANK> DEVICE void tma_prefetch(const Trimmed<RANK>& map) {
  tma_prefetch(map.whole), tma_prefetch(map.last);
}

// How many of the `count` positions from `first` on are loaded, if they come UNIT at a time.
template <int UNIT, int RANK> DEVICE int loaded(const TensorMap<RANK>&, int, int count) { return count; }
template <int UNIT, int RANK> DEVICE int loaded(const Trimmed<RANK>& map, int first, int count) {
  return (u32(min(max(map.length - first, 0), count)) + UNIT - 1) / UNIT * UNIT;
}
template <int RANK> DEVICE const TensorMap<RANK>& map_for(const TensorMap<RANK>& map, bool) { return map; }
template <int RANK> DEVICE const TensorMap<RANK>& map_for(const Trimmed<RANK>& map, bool whole) {
  return whole ? map.whole : map.last;
}

// Loads LENGTH positions of one block of K. CTAS CTAs call this alike, and each loads its share for them all.
template <class G, bool K_MAJOR, int LENGTH, int CTAS, class Map>
DEVICE void load_block(u32 to, const Map& map, u32 barrier, int sample, int position, int k, int rank, u64 policy) {
  constexpr int SHARE = (K_MAJOR ? LENGTH : G::BLOCK_K) / CTAS;  // rows of 128 bytes
  to += rank * SHARE * 128;
  if constexpr (K_MAJOR) {
    const int first = position + rank * SHARE, rows = loaded<1>(map, first, SHARE);
    if (rows > 0) tma_load<CTAS>(to, map_for(map, rows == SHARE), barrier, {k, first, sample}, policy);
  } else {
    UNROLL for (int p = 0; p < LENGTH; p += G::BLOCK_K) {
      if (p >= loaded<1>(map, position, LENGTH)) break;
      tma_load<CTAS>(to + p * 128, map_for(map, true), barrier, {position + p, k + rank * SHARE, sample}, policy);
    }
  }
}

// Loads what a tile needs of the term that has the blocks from `first` to `end`.
template <class G, class A, class B>
DEVICE void load_term(Ring<G>& ring, Pacer<G>& pacer, const A& a_maps, const B& b_maps, int first, int end,
                      const Policies& policies, const Work& work, int rank) {
  const int depth = (min(work.end_block, end) - first) * G::BLOCK_K;
  constexpr int PARTS = G::SPLIT ? 2 : 1;  // a split B holds each block's high parts, then its corrections
  const int a_rows = loaded<G::A_K_MAJOR ? 1 : G::BLOCK_K>(a_maps.first, work.corner.i, G::CTA_I);
  const int b_rows = loaded<G::B_K_MAJOR ? 1 : G::BLOCK_K>(b_maps.first, work.corner.j, G::J);
  const u32 bytes = a_rows * G::A_PRODUCTS * G::A_ROW + b_rows * G::B_PRODUCTS * PARTS * 128;
  ROLLED for (int k = max(work.first_block - first, 0) * G::BLOCK_K; k < depth; k += G::BLOCK_K) {
    const u32 a = ring.tile(), b = a + G::A_BYTES, barrier = ring.full(ring.bay);
    pacer.before_block();
    ring.await_empty();
    mbarrier_expect(barrier, bytes);
    a_maps.template each<G::A_PRODUCTS>([&](int p, const auto& map) INLINE {
      load_block<G, G::A_K_MAJOR, G::CTA_I, 1>(a + p * G::CTA_I * G::A_ROW, map, barrier, work.sample, work.corner.i, k,
                                               0, policies.a);
    });
    UNROLL for (int part = 0; part < PARTS; ++part) {
      b_maps.template each<G::B_PRODUCTS>([&](int p, const auto& map) INLINE {
        load_block<G, G::B_K_MAJOR, G::J, G::MULTICAST>(b + part * G::B_BYTES + p * G::J * 128, map, barrier,
                                                        work.sample, work.corner.j, k * PARTS + part * G::BLOCK_K, rank,
                                                        policies.b);
      });
    }
    ring.advance();
  }
}

}  // namespace fxfuse
