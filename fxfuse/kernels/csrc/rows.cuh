// Reduces whole rows without leaving the kernel, where the ROW_CTAS CTAs of a cluster lie side by side across the
// product. Each sends its rows' states to them all, so each can then finish its own tile, which is still in registers.
//
// Tiles use two inboxes in turn. One is written again only by a CTA that has received the next tile's states, and
// those are sent only after this tile's have been read.
#pragma once
#include "reductions.cuh"

namespace fxfuse {

template <class G> DEVICE u32 rows_barrier(const Tile<G>& tile) {
  return tile.own.cluster_barriers + tile.own.tiles % 2 * 8;
}

template <class G, class State> struct RowReduction {
  static_assert(!G::SWAPPED);
  using Across = Direction<G, COLUMNS>;
  static constexpr int BYTES = G::ROW_CTAS * G::I * sizeof(State);  // that arrive for each tile
  struct alignas(16) Shared { State inboxes[2][G::ROW_CTAS][G::I]; };

  const Tile<G>& tile;
  Shared& shared;
  State lines[2];

  DEVICE RowReduction(const Tile<G>& tile, Shared& shared) : tile(tile), shared(shared) {}

  template <bool INSIDE, class T, int SIZE> DEVICE void add(MaskedStrip<INSIDE> strip, const T (&values)[SIZE]) {
    add_lines<G, COLUMNS, 1>(lines, tile, strip, values);
    if (strip.along < Tile<G>::STRIPS_ALONG_J - 1) return;
    // A quad holds two rows: its even lanes end with the first, and its odd lanes with the second.
    const bool odd = threadIdx.x & 1;
    State state = select(odd, lines[1], lines[0]);
    state.merge(exchange(select(odd, lines[0], lines[1]), 1));
    state.merge(exchange(state, 2));
    if (threadIdx.x & 2) return;
    State& place =
        shared.inboxes[tile.own.tiles % 2][blockIdx.x % G::ROW_CTAS][tile.template local<ROWS>(strip, 0) + 8 * odd];
    if constexpr (G::ROW_CTAS == 1) {
      place = state;
    } else {
      u32 words[sizeof(State) / 4];
      memcpy(words, &state, sizeof(State));
      UNROLL for (int rank = 0; rank < G::ROW_CTAS; ++rank) {
        UNROLL for (int w = 0; w < sizeof(State) / 4; ++w) {
          send_to(rank, shared_address(&place) + 4 * w, words[w], rows_barrier(tile));
        }
      }
    }
  }

  // The state of the tile's row that this thread finishes, after await_rows.
  DEVICE State whole() const {
    const auto& inbox = shared.inboxes[tile.own.tiles % 2];
    State state = inbox[0][threadIdx.x % G::I];
    UNROLL for (int rank = 1; rank < G::ROW_CTAS; ++rank) state.merge(inbox[rank][threadIdx.x % G::I]);
    return state;
  }
};

template <class G, class... Reductions> DEVICE void await_rows(const Tile<G>& tile, const Reductions&...) {
  if constexpr (G::ROW_CTAS == 1) {
    tile.sync();
  } else {
    if (threadIdx.x % WARPGROUP_THREADS == 0) mbarrier_expect(rows_barrier(tile), (Reductions::BYTES + ...));
    mbarrier_wait_for_cluster(rows_barrier(tile), tile.own.tiles / 2 % 2);
  }
}

// Every CTA of the cluster has the value, and the first stores it.
template <class G, class T, class Wide>
DEVICE void store_row(const Tile<G>& tile, const Tensor<T>& tensor, Wide value) {
  const int place = threadIdx.x % WARPGROUP_THREADS, row = tile.corner.i + place;
  if (tile.corner.j == 0 && place < G::I && row < tile.problem.m) tensor.at(row, 0) = narrow<T>(value);
}

}  // namespace fxfuse
