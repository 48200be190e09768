// Reduces whole rows without leaving the kernel, where ROW_CTAS CTAs lie side by side across the product. Each sends
// its rows' states to them all, so each can then finish its own tile, which is still in registers.
//
// A cluster's CTAs write to each other's shared memory. RELAYED ones may be many more, and lie anywhere on the GPU.
// They leave letters in a mailbox in global memory. A letter is a state and the number of its tile, which tells a
// reader that it has arrived, so no fence is needed.
//
// Those that wait for each other have consecutive numbers, and CTAs start in order, so the first of them always end and
// make room for the rest. They are at most a third of the GPU, which leaves the rest to a collective that is waiting
// for this kernel. A cooperative launch would want all of it, and so would deadlock with that collective.
//
// Tiles use two inboxes or mailboxes in turn. One is written again only by a CTA that has received the next tile's
// states, and those are sent only after this tile's have been read.
#pragma once
#include "reductions.cuh"

namespace fxfuse {

// The states of a thread's two rows in the slab that is being reduced.
template <class G, class State> struct RowLines {
  static_assert(!G::SWAPPED);
  State lines[2];

  // After a slab's last strip, calls `send(row, state)` in one lane for each of the warp's rows.
  template <bool INSIDE, class T, int SIZE, class Send>
  DEVICE void add(const Tile<G>& tile, MaskedStrip<INSIDE> strip, const T (&values)[SIZE], Send send) {
    add_lines<G, COLUMNS, 1>(lines, tile, strip, values);
    if (strip.along < Tile<G>::STRIPS_ALONG_J - 1) return;
    // A quad holds two rows: its even lanes end with the first, and its odd lanes with the second.
    const bool odd = threadIdx.x & 1;
    State state = select(odd, lines[1], lines[0]);
    state.merge(exchange(select(odd, lines[0], lines[1]), 1));
    state.merge(exchange(state, 2));
    if (!(threadIdx.x & 2)) send(tile.template local<ROWS>(strip, 0) + 8 * odd, state);
  }
};

// The row that a thread finishes. It is one of its own warp's, so no warp waits for another.
template <class G> DEVICE int own_row() { return Direction<G, ROWS>::own_position(0) % G::I; }

template <class G> DEVICE u32 rows_barrier(const Tile<G>& tile) {
  return tile.own.cluster_barriers + tile.own.tiles % 2 * 8;
}

template <class G, class State> struct ClusterReduction {
  static constexpr int BYTES = G::ROW_CTAS * G::I * sizeof(State);  // that arrive for each tile
  struct alignas(16) Shared { State inboxes[2][G::ROW_CTAS][G::I]; };

  const Tile<G>& tile;
  Shared& shared;
  RowLines<G, State> lines;

  DEVICE ClusterReduction(const Tile<G>& tile, Shared& shared) : tile(tile), shared(shared) {}

  template <class AnyStrip, class Values> DEVICE void add(AnyStrip strip, const Values& values) {
    lines.add(tile, strip, values, [&](int row, State state) INLINE {
      State& place = shared.inboxes[tile.own.tiles % 2][Scheduler<G>::place_in_row()][row];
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
    });
  }

  // The state of the thread's own row, after await_rows.
  DEVICE State whole() const {
    const auto& inbox = shared.inboxes[tile.own.tiles % 2];
    State state = inbox[0][own_row<G>()];
    UNROLL for (int rank = 1; rank < G::ROW_CTAS; ++rank) state.merge(inbox[rank][own_row<G>()]);
    return state;
  }
};

template <class G, class... Reductions> DEVICE void await_rows(const Tile<G>& tile, const Reductions&...) {
  if constexpr (G::ROW_CTAS == 1) {
    __syncwarp();
  } else {
    if (threadIdx.x % WARPGROUP_THREADS == 0) mbarrier_expect(rows_barrier(tile), (Reductions::BYTES + ...));
    mbarrier_wait_for_cluster(rows_barrier(tile), tile.own.tiles / 2 % 2);
  }
}

template <class G, class State> struct RelayedReduction {
  static_assert(sizeof(State) <= 12);
  const Tile<G>& tile;
  uint4* const mailboxes;  // zeros at first
  RowLines<G, State> lines;

  DEVICE RelayedReduction(const Tile<G>& tile, uint4* mailboxes) : tile(tile), mailboxes(mailboxes) {}

  template <class AnyStrip, class Values> DEVICE void add(AnyStrip strip, const Values& values) {
    lines.add(tile, strip, values, [&](int row, State state) INLINE {
      uint4 letter = {0, 0, 0, postmark()};
      memcpy(&letter, &state, sizeof(State));
      store_whole(mailbox() + Scheduler<G>::place_in_row() * G::I + row, letter);
    });
  }

  // Waits for the letters of the thread's own row, several at once. Where two lanes have one row, each reads half.
  DEVICE State whole() const {
    constexpr int LANES = WARPGROUP_THREADS / G::I, EACH = (G::ROW_CTAS + LANES - 1) / LANES;
    constexpr int ROUNDS = (EACH + G::LETTERS - 1) / G::LETTERS, AT_ONCE = (EACH + ROUNDS - 1) / ROUNDS;
    State state;
    ROLLED for (int round = 0; round < ROUNDS; ++round) {
      const int first = LANES * round * AT_ONCE + threadIdx.x / 16 % LANES;
      const uint4* const from = mailbox() + first * G::I + own_row<G>();
      State states[AT_ONCE];
      bool missing;
      do {
        missing = false;
        UNROLL for (int b = 0; b < AT_ONCE; ++b) {
          if (LANES * ROUNDS * AT_ONCE > G::ROW_CTAS && first + LANES * b >= G::ROW_CTAS) continue;
          const uint4 letter = load_whole(from + LANES * b * G::I);
          memcpy(states + b, &letter, sizeof(State));
          missing |= letter.w != postmark();
        }
      } while (__any_sync(~0u, missing));
      const State part = tree<AT_ONCE>(states, [](State a, State b) { return a.merge(b), a; });
      if constexpr (ROUNDS == 1) state = part;
      else state.merge(part);
    }
    if constexpr (LANES == 2) state.merge(exchange(state, 16));
    return state;
  }

 private:
  // A kernel that redoes a call finds the letters of the first try.
  DEVICE u32 postmark() const { return 2 * tile.own.tiles + (G::REDOES ? 2 : 1); }
  // This tile's: [ROW_CTAS][I]. The warpgroups that lie side by side have two.
  DEVICE uint4* mailbox() const {
    const u32 line = blockIdx.x / (G::MULTICAST * G::ROW_CTAS) * G::MULTICAST + blockIdx.x % G::MULTICAST;
    return mailboxes + ((line * 2 + tile.warp / 4) * 2 + tile.own.tiles % 2) * (G::ROW_CTAS * G::I);
  }
};

// Every CTA of the row has the value, and the first stores it.
template <class G, class T, class Wide>
DEVICE void store_row(const Tile<G>& tile, const Tensor<T>& tensor, Wide value) {
  const int place = Direction<G, ROWS>::own_position(0), row = tile.corner.i + place;
  if (tile.corner.j == 0 && place < G::I && row < tile.problem.m) tensor.at(row, 0) = narrow<T>(value);
}

}  // namespace fxfuse
