// Moves strips of 16-bit and 8-bit elements through shared memory, so that global memory sees whole sectors.
//
// A patch is one warp's strip: 16 swizzled rows of 64 or 32 elements. Each warp has its own PATCHES, so none waits for
// another. The first STORE_PATCHES are for its outputs, and the last are STREAM_DEPTH for each of its STREAMS of
// inputs. These overlap where nothing is stored until the streams have been read. The tile must not be swapped.
#pragma once
#include "direct.cuh"

namespace fxfuse {

template <class G> constexpr int PATCH_BYTES = 16 * G::STRIP_J * 2;
template <class G> constexpr int STREAM_PATCHES = G::STREAMS * G::STREAM_DEPTH;  // each has a barrier
template <class G> constexpr bool PATCHES_OVERLAP = G::STORE_PATCHES + STREAM_PATCHES<G> > G::PATCHES;
template <class G> constexpr int WARP_PATCH_BYTES = G::PATCHES * PATCH_BYTES<G>;

// The offset of a row's 16-byte unit.
template <class G, int ELEMENT_BYTES = 2> DEVICE u32 in_patch(int row, int unit) {
  return swizzled<G::STRIP_J * ELEMENT_BYTES / 16>(row, unit);
}

// This lane's row address for the four matrices that hold a thread's elements from `first`, a multiple of 8.
template <class G> DEVICE u32 matrix_row(u32 patch, int first) {
  const int lane = threadIdx.x % 32;
  return patch + in_patch<G>(lane % 16, first / 4 + lane / 16);
}

// Where a thread's elements `e` and `e + 1` lie, if each is a byte.
template <class G> DEVICE u32 byte_pair(u32 patch, int e) {
  const int lane = threadIdx.x % 32;
  return patch + in_patch<G, 1>(lane / 4 + e % 4 * 4, e / 8) + e % 8 / 4 * 8 + lane % 4 * 2;
}

// A thread's elements of a mask, two neighbours in each word.
template <int SIZE> struct MaskBytes {
  u32 pairs[SIZE / 2];

  DEVICE bool operator[](int e) const { return pairs[e / 2] & 0xff << e % 2 * 8; }
};

template <class T, class G> DEVICE auto read_patch(u32 patch) {
  constexpr int SIZE = Tile<G>::STRIP_SIZE;
  if constexpr (same<T, bool>) {
    MaskBytes<SIZE> mask;
    UNROLL for (int e = 0; e < SIZE; e += 2) mask.pairs[e / 2] = load_shared_pair(byte_pair<G>(patch, e));
    return mask;
  } else {
    Packet<T, SIZE> packed;
    UNROLL for (int e = 0; e < SIZE; e += 8) load_matrices(packed.storage.at + e / 2, matrix_row<G>(patch, e));
    return packed;
  }
}

// The warp's next patch for an output, once TMA has read what it held before.
template <class G> DEVICE u32 free_patch(const Tile<G>& tile) {
  const u32 patch = tile.own.patches + tile.own.stores++ % G::STORE_PATCHES * PATCH_BYTES<G>;
  await_tma_stores<G::STORE_PATCHES - 1>();
  __syncwarp();
  return patch;
}

template <class T, class G, class Wide, int SIZE> DEVICE u32 fill_patch(const Tile<G>& tile, const Wide (&v)[SIZE]) {
  if constexpr (sizeof(T) == 2) {
    const auto packed = Packet<T, SIZE>::of(v);
    const u32 patch = free_patch(tile);
    UNROLL for (int e = 0; e < SIZE; e += 8) store_matrices(matrix_row<G>(patch, e), packed.storage.at + e / 2);
    return patch;
  } else {
    const u32 patch = free_patch(tile);
    UNROLL for (int e = 0; e < SIZE; e += 2) {
      if constexpr (same<T, bool>) store_shared_pair(byte_pair<G>(patch, e), v[e] | v[e + 1] << 8);
      else store_shared_pair(byte_pair<G>(patch, e), pack_bytes<T>(v[e], v[e + 1]));
    }
    return patch;
  }
}

// The warp's strip, as TMA addresses it.
template <class G> DEVICE Box box_of(const Tile<G>& tile, Strip strip) {
  return {tile.corner.j + tile.template start<COLUMNS>(strip), tile.corner.i + tile.template start<ROWS>(strip),
          tile.sample};
}

template <class G, int RANK>
DEVICE void empty_patch(const Tile<G>& tile, Strip strip, u32 patch, const TensorMap<RANK>& map) {
  fence_before_tma();
  __syncwarp();
  if (leads_warp()) tma_store(map, patch, box_of(tile, strip), tile.problem.policies.stores);
}

// For rows that TMA refuses because they are not aligned.
template <class G, class T>
DEVICE void empty_patch(const Tile<G>& tile, Strip strip, u32 patch, const Tensor<T>& tensor) {
  const int lane = threadIdx.x % 32, rows = min(16, tile.template room<ROWS>(strip));
  const int columns = tile.template room<COLUMNS>(strip);
  T* to = &tensor.at(tile.corner.i + tile.template start<ROWS>(strip), 0) + tile.corner.j +
          tile.template start<COLUMNS>(strip);
  if (leads_warp()) skip_tma_store();  // keeps one commit of stores for each patch, which fill_patch counts on
  __syncwarp();
#pragma unroll 4
  for (int row = 0; row < rows; ++row, to += tensor.row_stride) {
    UNROLL for (int column = lane; column < lane + G::STRIP_J; column += 32) {
      const u32 byte = column * sizeof(T);
      const u32 bits = load_shared_pair(patch + in_patch<G, sizeof(T)>(row, byte / 16) + byte % 16 / 2 * 2);
      if (column >= columns) continue;
      if constexpr (same<T, bool>) to[column] = bits >> byte % 2 * 8 & 1;
      else if constexpr (quantised<T>) to[column] = T{char(bits >> byte % 2 * 8)};
      else to[column] = T{u16(bits)};
    }
  }
  if constexpr (PATCHES_OVERLAP<G>) fence_before_tma();  // the next tile's streams load into this patch
}

template <class T, class G, class To, class Wide, int SIZE>
DEVICE void store_patch(const Tile<G>& tile, Strip strip, const To& to, const Wide (&values)[SIZE]) {
  empty_patch(tile, strip, fill_patch<T>(tile, values), to);
}

// TMA clips a box only at the tensor's edge, so it cannot store the strip in which an expert's rows end.
template <class T, class G, class Wide, int SIZE>
DEVICE void store_patch(const Tile<G>& tile, Strip strip, const TensorMap<2>& map, const Tensor<T>& tensor,
                        const Wide (&values)[SIZE]) {
  const u32 patch = fill_patch<T>(tile, values);
  if (tile.template room<ROWS>(strip) >= 16) empty_patch(tile, strip, patch, map);
  else empty_patch(tile, strip, patch, tensor);
}

// Has L2 fetch a CTA's part of an earlier tile again, for the sweep that is about to read it.
template <class G> DEVICE void recall(const TensorMap<2>& map, Corner corner) {
  ROLLED for (int i = 0; i < G::CTA_I; i += 16) {
    UNROLL for (int j = 0; j < G::J; j += G::STRIP_J) tma_prefetch_box(map, {corner.j + j, corner.i + i, 0});
  }
}

// An input that is read ahead: its first strips arrive during the main loop, and each `next` asks for another. It goes
// by TMA because the fence before a store would wait for any other kind of load to land.
//
// An epilogue that is not hidden also has L2 fetch the rest. All CTAs do that at once, which holds up the operands of
// a main loop, so in ping-pong it costs more than it saves.
//
// With a PERIOD, which is whole strips, the input has only so many columns, and repeats.
template <class G, class T, int NUMBER, int RANK, int PERIOD = 0> struct Stream {
  const Tile<G>& tile;
  const TensorMap<RANK>& map;

  DEVICE Stream(const Tile<G>& tile, const TensorMap<RANK>& map) : tile(tile), map(map) {
    if (!leads_warp()) return;
    if constexpr (PATCHES_OVERLAP<G>) await_tma_stores<0>();
    UNROLL for (int ahead = 0; ahead < STRIPS; ++ahead) {
      const Strip strip = after({0, 0}, ahead);
      if (ahead < G::STREAM_DEPTH) request(strip);
      else if (!G::PINGPONG) tma_prefetch_box(map, box(strip));
    }
  }

  DEVICE auto next(Strip strip) const {
    mbarrier_wait(barrier(strip), count(strip) / G::STREAM_DEPTH % 2);
    const auto packed = read_patch<T, G>(patch(strip));
    fence_before_tma();
    __syncwarp();
    const Strip later = after(strip, G::STREAM_DEPTH);
    if (later.slab < Tile<G>::SLABS && leads_warp()) request(later);
    return packed;
  }

 private:
  static constexpr int ALONG = Tile<G>::STRIPS_ALONG_J, STRIPS = Tile<G>::SLABS * ALONG;
  static constexpr int FIRST = G::PATCHES - STREAM_PATCHES<G>;

  DEVICE static Strip after(Strip strip, int steps) {
    return {strip.slab + (strip.along + steps) / ALONG, (strip.along + steps) % ALONG};
  }
  // The stream's strips, counted over all tiles, go round its patches.
  DEVICE u32 count(Strip strip) const { return tile.own.tiles * STRIPS + strip.slab * ALONG + strip.along; }
  DEVICE u32 place(Strip strip) const { return NUMBER * G::STREAM_DEPTH + count(strip) % G::STREAM_DEPTH; }
  DEVICE u32 patch(Strip strip) const { return tile.own.patches + (FIRST + place(strip)) * PATCH_BYTES<G>; }
  DEVICE u32 barrier(Strip strip) const { return tile.own.stream_barriers + 8 * place(strip); }

  DEVICE Box box(Strip strip) const {
    Box box = box_of(tile, strip);
    if constexpr (PERIOD > 0) box.inner = u32(box.inner) % PERIOD;
    return box;
  }
  DEVICE void request(Strip strip) const {
    mbarrier_expect(barrier(strip), 16 * G::STRIP_J * sizeof(T));
    tma_load<1>(patch(strip), map, barrier(strip), box(strip), tile.problem.policies.streams);
  }
};

}  // namespace fxfuse
