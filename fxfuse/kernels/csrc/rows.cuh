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

template <class G> DEVICE u32 rows_barrier(const Tile<G>& tile) {
  return tile.own.cluster_barriers + tile.own.tiles % 2 * 8;
}

template <class G, class State> struct RowReduction {
  static_assert(!G::SWAPPED);
  using Across = Direction<G, COLUMNS>;
  static constexpr int SENDERS = G::RELAYED ? 1 : G::ROW_CTAS;  // to an inbox; letters are merged before they get there
  static constexpr int BYTES = SENDERS * G::I * sizeof(State);  // that arrive for each tile
  struct alignas(16) Shared { State inboxes[2][SENDERS][G::I]; };

  const Tile<G>& tile;
  Shared& shared;
  uint4* const mailboxes;  // zeros at first
  State lines[2];

  DEVICE RowReduction(const Tile<G>& tile, Shared& shared, uint4* mailboxes = nullptr)
      : tile(tile), shared(shared), mailboxes(mailboxes) {}

  template <bool INSIDE, class T, int SIZE> DEVICE void add(MaskedStrip<INSIDE> strip, const T (&values)[SIZE]) {
    add_lines<G, COLUMNS, 1>(lines, tile, strip, values);
    if (strip.along < Tile<G>::STRIPS_ALONG_J - 1) return;
    // A quad holds two rows: its even lanes end with the first, and its odd lanes with the second.
    const bool odd = threadIdx.x & 1;
    State state = select(odd, lines[1], lines[0]);
    state.merge(exchange(select(odd, lines[0], lines[1]), 1));
    state.merge(exchange(state, 2));
    if (threadIdx.x & 2) return;
    const int row = tile.template local<ROWS>(strip, 0) + 8 * odd, sender = Scheduler<G>::place_in_row();
    State& place = shared.inboxes[tile.own.tiles % 2][sender % SENDERS][row];
    if constexpr (G::RELAYED) {
      static_assert(sizeof(State) <= 12);
      uint4 letter = {0, 0, 0, postmark()};
      memcpy(&letter, &state, sizeof(State));
      store_whole(mailbox() + sender * G::I + row, letter);
    } else if constexpr (G::ROW_CTAS == 1) {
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
    UNROLL for (int rank = 1; rank < SENDERS; ++rank) state.merge(inbox[rank][threadIdx.x % G::I]);
    return state;
  }

  // Waits for the letters, and merges them into the inbox. Two threads share a row's, and read several at once.
  DEVICE void collect() const {
    constexpr int EACH = (G::ROW_CTAS + 1) / 2, MOST = 8;
    constexpr int ROUNDS = (EACH + MOST - 1) / MOST, AT_ONCE = (EACH + ROUNDS - 1) / ROUNDS;
    ROLLED for (int row = threadIdx.x % WARPGROUP_THREADS / 2; row < G::I; row += WARPGROUP_THREADS / 2) {
      State state;
      ROLLED for (int round = 0; round < ROUNDS; ++round) {
        const int first = 2 * round * AT_ONCE + threadIdx.x % 2;
        const uint4* const from = mailbox() + first * G::I + row;
        const auto due = [&](int b) { return first + 2 * b < G::ROW_CTAS; };
        State states[AT_ONCE];
        bool missing;
        do {
          missing = false;
          UNROLL for (int b = 0; b < AT_ONCE; ++b) {
            if (!due(b)) continue;
            const uint4 letter = load_whole(from + 2 * b * G::I);
            memcpy(states + b, &letter, sizeof(State));
            missing |= letter.w != postmark();
          }
        } while (missing);
        state.merge(tree<AT_ONCE>(states, [](State a, State b) { return a.merge(b), a; }));
      }
      state.merge(exchange(state, 1));
      if (threadIdx.x % 2 == 0) shared.inboxes[tile.own.tiles % 2][0][row] = state;
    }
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

template <class G, class... Reductions> DEVICE void await_rows(const Tile<G>& tile, const Reductions&... reductions) {
  if constexpr (G::RELAYED) (reductions.collect(), ...);
  if constexpr (G::RELAYED || G::ROW_CTAS == 1) {
    tile.sync();
  } else {
    if (threadIdx.x % WARPGROUP_THREADS == 0) mbarrier_expect(rows_barrier(tile), (Reductions::BYTES + ...));
    mbarrier_wait_for_cluster(rows_barrier(tile), tile.own.tiles / 2 % 2);
  }
}

// Every CTA of the row has the value, and the first stores it.
template <class G, class T, class Wide>
DEVICE void store_row(const Tile<G>& tile, const Tensor<T>& tensor, Wide value) {
  const int place = threadIdx.x % WARPGROUP_THREADS, row = tile.corner.i + place;
  if (tile.corner.j == 0 && place < G::I && row < tile.problem.m) tensor.at(row, 0) = narrow<T>(value);
}

}  // namespace fxfuse
