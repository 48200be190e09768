// Moves chunks of 16-bit elements through shared memory, so that global memory sees whole rows of 128 bytes.
//
// A patch is one warp's chunk: 16 swizzled rows of 64 elements. Each warp owns STORE_PATCHES for its outputs, then
// STREAM_DEPTH for each of its STREAMS of inputs, so no warp waits for another. The tile must not be swapped.
#pragma once
#include "direct.cuh"

namespace fxfuse {

constexpr int PATCH_BYTES = 2048;
template <class G> constexpr int WARP_PATCH_BYTES = (G::STORE_PATCHES + G::STREAMS * G::STREAM_DEPTH) * PATCH_BYTES;

// This lane's row address for the matrices that hold elements 8 * quarter to 8 * quarter + 7.
DEVICE u32 matrix_row(u32 patch, int quarter) {
  const int lane = threadIdx.x % 32;
  return patch + swizzled(lane % 16, 2 * quarter + lane / 16);
}

template <class T, class G> DEVICE u32 fill_patch(const Tile<G>& tile, const float (&values)[32]) {
  const auto packed = Packet<T, 32>::of(values);
  const u32 patch = tile.patches + tile.stores++ % G::STORE_PATCHES * PATCH_BYTES;
  if (threadIdx.x % 32 == 0) await_tma_stores<G::STORE_PATCHES - 1>();
  __syncwarp();
  UNROLL for (int quarter = 0; quarter < 4; ++quarter) store_matrices(matrix_row(patch, quarter), packed.storage.at + 4 * quarter);
  return patch;
}

template <class T, class G> DEVICE void store_patch(const Tile<G>& tile, int chunk, const TensorMap& map, const float (&values)[32]) {
  const u32 patch = fill_patch<T>(tile, values);
  fence_before_tma();
  __syncwarp();
  if (threadIdx.x % 32 == 0) {
    tma_store(&map, patch, tile.corner.j + tile.template start<COLUMNS>(chunk), tile.corner.i + tile.template start<ROWS>(chunk));
  }
}

// For rows that TMA refuses because they are not aligned.
template <class T, class G> DEVICE void store_patch(const Tile<G>& tile, int chunk, const Tensor<T>& tensor, const float (&values)[32]) {
  const u32 patch = fill_patch<T>(tile, values);
  const int lane = threadIdx.x % 32, rows = min(16, tile.template room<ROWS>(chunk)), columns = tile.template room<COLUMNS>(chunk);
  T* to = &tensor.at(tile.corner.i + tile.template start<ROWS>(chunk), 0) + tile.corner.j + tile.template start<COLUMNS>(chunk);
  if (lane == 0) skip_tma_store();  // keeps one group of stores for each patch, which fill_patch counts on
  __syncwarp();
#pragma unroll 4
  for (int row = 0; row < rows; ++row, to += tensor.row_stride) {
    UNROLL for (int column = lane; column < lane + 64; column += 32) {
      const u32 word = load_shared(patch + swizzled(row, column / 8) + column % 8 / 2 * 4);
      if (column < columns) to[column] = T{u16(word >> lane % 2 * 16)};
    }
  }
}

// An input that is read ahead: its first chunks arrive during the main loop, and each `next` asks for another.
// Every stream is read once in each chunk, always in the same order.
template <class G, class T> struct Stream {
  const Tile<G>& tile;
  const Tensor<T, true>& tensor;
  const u32 patches;

  DEVICE Stream(const Tile<G>& tile, const Tensor<T, true>& tensor, int number)
      : tile(tile), tensor(tensor), patches(tile.patches + (G::STORE_PATCHES + number * G::STREAM_DEPTH) * PATCH_BYTES) {
    prefetch(tile, tensor);
    UNROLL for (int chunk = 0; chunk < G::STREAM_DEPTH; ++chunk) request(chunk);
  }

  DEVICE Packet<T, 32> next(int chunk) const {
    Packet<T, 32> packed;
    await_copies<G::STREAMS * G::STREAM_DEPTH - 1>();
    __syncwarp();
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) load_matrices(packed.storage.at + 4 * quarter, matrix_row(patch(chunk), quarter));
    __syncwarp();
    request(chunk + G::STREAM_DEPTH);
    return packed;
  }

 private:
  DEVICE u32 patch(int chunk) const { return patches + chunk % G::STREAM_DEPTH * PATCH_BYTES; }

  DEVICE void request(int chunk) const {
    if (chunk < Tile<G>::CHUNKS) {
      const int lane = threadIdx.x % 32, column = tile.corner.j + tile.template start<COLUMNS>(chunk) + lane % 8 * 8;
      const int bytes = min(max(2 * (tile.problem.n - column), 0), 16);
      UNROLL for (int pass = 0; pass < 4; ++pass) {
        const int row = 4 * pass + lane / 8, source = min(tile.corner.i + tile.template start<ROWS>(chunk) + row, tile.problem.m - 1);
        copy_async(patch(chunk) + swizzled(row, lane % 8), &tensor.at(source, bytes ? column : 0), bytes);
      }
    }
    commit_copies();
  }
};

}  // namespace fxfuse
