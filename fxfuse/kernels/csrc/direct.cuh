// Moves a strip between registers and global memory directly. This serves any element type, strides and orientation.
// COUNT is 2 where neighbours can move together: the tile is not swapped, the tensor is aligned and N is even.
#pragma once
#include "tile.cuh"

namespace fxfuse {

template <class T, int COUNT, int SIZE> struct Loaded {
  Packet<T, COUNT> packets[SIZE / COUNT];

  DEVICE auto operator[](int e) const { return packets[e / COUNT][e % COUNT]; }
};

// Positions past the edge read the edge. SPAN columns share an element of the tensor.
template <int COUNT, int SPAN, class G, class T, bool ALIGNED, int PERIOD, int HALF>
DEVICE auto load_direct(const Tile<G>& tile, Strip strip, const Tensor<T, ALIGNED, PERIOD, HALF>& tensor) {
  Loaded<T, COUNT, Tile<G>::STRIP_SIZE> loaded;
  UNROLL for (int e = 0; e < Tile<G>::STRIP_SIZE; e += COUNT) {
    const int row = min(tile.template position<ROWS>(strip, e), tile.problem.m - 1);
    const u32 column = min(tile.template position<COLUMNS>(strip, e), tile.problem.n - COUNT);
    loaded.packets[e / COUNT] = tensor.template packet<COUNT>(row, column / SPAN);
  }
  return loaded;
}

template <int COUNT, int SPAN, class G, class T, bool ALIGNED, class Wide, int SIZE>
DEVICE void store_direct(const Tile<G>& tile, Strip strip, const Tensor<T, ALIGNED>& tensor,
                         const Wide (&values)[SIZE]) {
  using Down = Direction<G, ROWS>;
  using Across = Direction<G, COLUMNS>;
  if (Across::lane_offset() % SPAN) return;
  const int row = tile.template position<ROWS>(strip, 0), column = tile.template position<COLUMNS>(strip, 0);
  const int rows = tile.template limit<ROWS>() - row, columns = tile.problem.n - column;
  T* const first = tensor.data + row * tensor.row_stride + u32(column) / SPAN;
  UNROLL for (int e = 0; e < SIZE; e += COUNT) {
    const int down = Down::offset(Down::place_in_line(e)), across = Across::offset(Across::place_in_line(e));
    if (across % SPAN == 0 && down < rows && across < columns) {
      reinterpret_cast<Packet<T, COUNT>&>(first[down * tensor.row_stride + across / SPAN]) =
          Packet<T, COUNT>::of(values + e);
    }
  }
}

// Asks L2 for the warpgroup's tile of a tensor with contiguous rows, so that the epilogue does not wait on memory.
template <class G, class T, int PERIOD, int HALF>
DEVICE void prefetch(const Tile<G>& tile, const Tensor<T, true, PERIOD, HALF>& tensor) {
  constexpr int HEIGHT = Direction<G, ROWS>::LENGTH, LINE = 128 / sizeof(T);
  constexpr int LINES = (Direction<G, COLUMNS>::LENGTH + LINE - 1) / LINE;
  UNROLL for (int first = 0; first < HEIGHT * LINES; first += WARPGROUP_THREADS) {
    const u32 line = first + threadIdx.x % WARPGROUP_THREADS;
    const int row = tile.template origin<ROWS>() + line / LINES;
    const int column = tile.template origin<COLUMNS>() + line % LINES * LINE;
    if (line < HEIGHT * LINES && row < tile.problem.m && column < tile.problem.n) {
      prefetch_to_l2(&tensor.at(row, column));
    }
  }
}

}  // namespace fxfuse
