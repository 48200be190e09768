// Reduces a tile in registers, along either axis and in either orientation. The order of merges is fixed, so the
// same call gives the same bits.
#pragma once
#include "states.cuh"
#include "vectors.cuh"

namespace fxfuse {

// A thread's elements along one axis of a strip. Where SPAN columns share a value, only the first of them counts.
template <class D, int SPAN, bool INSIDE> struct StripLine {
  int first, room;  // the position of the warp's strip, and how far it is from the edge

  DEVICE bool whole() const { return SPAN == 1 && INSIDE; }
  DEVICE bool valid(int t) const {
    return D::offset(t) % SPAN == 0 && D::lane_offset() % SPAN == 0 &&
           (INSIDE || D::offset(t) < room - D::lane_offset());
  }
  DEVICE int index(int t) const { return u32(first + D::lane_offset()) / SPAN + D::offset(t) / SPAN; }
};

// Adds a strip to the states of a thread's lines along OVER. A line along J runs on through the slab's strips.
template <class G, Axis OVER, int SPAN, class State, int COUNT, bool INSIDE, class T, int SIZE>
DEVICE void add_lines(State (&lines)[COUNT], const Tile<G>& tile, MaskedStrip<INSIDE> strip, const T (&values)[SIZE]) {
  using Over = Direction<G, OVER>;
  const StripLine<Over, OVER == COLUMNS ? SPAN : 1, INSIDE> line{
      tile.template origin<OVER>() + tile.template start<OVER>(strip), tile.template room<OVER>(strip)};
  UNROLL for (int k = 0; k < COUNT; ++k) {
    T v[Over::COUNT];
    UNROLL for (int t = 0; t < Over::COUNT; ++t) v[t] = values[Over::element(t, k)];
    if (!Over::IS_J || strip.along == 0) lines[k] = State{};
    const State before = lines[k];
    accumulate(lines[k], v, line);
    if constexpr (G::SPARE_STRIPS && OVER == COLUMNS) lines[k] = select(line.room > 0, lines[k], before);
  }
}

// Reduces the axis OVER of a value that SPAN columns share, to partial states in global memory.
//
// Each result of the tile is held by four parties: the lanes of a quad when J is reduced, the warps when I is. They
// leave their states in shared memory for one thread to merge.
//
// Tiles that are `slots` apart along OVER share a slot. The planner picks `slots` so that one warpgroup computes them
// all, in rising order; so the thread that merges also carries the slot's state from each of them to the next.
template <class G, Axis OVER, class State, int SPAN = 1> struct TileReduction {
  static constexpr Axis KEPT = OVER == ROWS ? COLUMNS : ROWS;
  using Over = Direction<G, OVER>;
  using Kept = Direction<G, KEPT>;
  static constexpr int KEPT_SPAN = KEPT == COLUMNS ? SPAN : 1;
  struct alignas(16) Shared { State states[Kept::LENGTH][4]; };

  const Tile<G>& tile;
  const Partials<State> partials;  // a copy, because one sample's is a temporary
  Shared& shared;
  State carried[Kept::PER_THREAD], lines[Kept::COUNT];

  DEVICE TileReduction(const Tile<G>& tile, const Partials<State>& partials, Shared& shared)
      : tile(tile), partials(partials), shared(shared) {
    if constexpr (OVER == COLUMNS) {
      UNROLL for (int e = 0; e < Kept::PER_THREAD; ++e) {
        if (part() >= partials.slots.value && owns(e)) carried[e] = slot(e);
      }
    }
  }

  template <bool INSIDE, class T, int SIZE> DEVICE void add(MaskedStrip<INSIDE> strip, const T (&values)[SIZE]) {
    add_lines<G, OVER, SPAN>(lines, tile, strip, values);
    if constexpr (!Over::IS_J) {
      merge_lanes<Kept::COUNT, 16>(strip, 0);
    } else if (strip.along == Tile<G>::STRIPS_ALONG_J - 1) {
      UNROLL for (int k = 0; k < Kept::COUNT; ++k) {
        shared.states[tile.template local<KEPT>(strip, Over::element(0, k))][threadIdx.x % 4] = lines[k];
      }
    }
  }

  // Call after the last strip and a sync of the tile.
  DEVICE void finish() {
    UNROLL for (int e = 0; e < Kept::PER_THREAD; ++e) {
      if (!owns(e)) continue;
      State state = shared.states[place(e)][0];
      UNROLL for (int party = 1; party < 4; ++party) state.merge(shared.states[place(e)][party]);
      if constexpr (OVER == COLUMNS) state.merge(carried[e]);
      slot(e) = state;
    }
  }

 private:
  DEVICE u32 part() const { return u32(tile.template origin<OVER>()) / Over::LENGTH; }
  DEVICE int place(int e) const { return e * WARPGROUP_THREADS + threadIdx.x % WARPGROUP_THREADS; }
  DEVICE bool owns(int e) const {
    return place(e) < min(Kept::LENGTH, tile.template limit<KEPT>() - tile.template origin<KEPT>()) &&
           place(e) % KEPT_SPAN == 0 && tile.template origin<OVER>() < tile.template limit<OVER>();
  }
  DEVICE State& slot(int e) const {
    return partials.at(part() % partials.slots, u32(tile.template origin<KEPT>() + place(e)) / KEPT_SPAN);
  }

  // Eight lanes each hold COUNT states. At every step a lane gives half of them away and merges the other half, which
  // takes a third of the shuffles that merging each state across all the lanes would.
  template <int COUNT, int BIT> DEVICE void merge_lanes(Strip strip, int first) {
    if constexpr (BIT >= 4) {
      const bool upper = threadIdx.x & BIT;
      constexpr int HALF = COUNT / 2;
      UNROLL for (int k = 0; k < (HALF ? HALF : 1); ++k) {
        const State given = select(upper, lines[k], lines[k + HALF]);
        lines[k] = select(upper, lines[k + HALF], lines[k]);
        lines[k].merge(exchange(given, BIT));
      }
      merge_lanes<HALF ? HALF : 1, BIT / 2>(strip, first + upper * HALF);
    } else if (Kept::COUNT >= 8 || !(threadIdx.x & 4)) {  // with only four states, two lanes end with the same one
      UNROLL for (int k = 0; k < COUNT; ++k) {
        const int position = tile.template start<KEPT>(strip) + Kept::lane_offset() + Kept::offset(first + k);
        State& state = shared.states[position][tile.warp % 4];
        if (strip.slab > 0) lines[k].merge(state);
        state = lines[k];
      }
    }
  }
};

// Picks along the axis OVER. Only one thread of the whole grid holds each wanted element, and it writes the only slot.
template <Axis OVER, int SPAN, class G, Axis KEPT, int SIZE>
DEVICE void pick(const Tile<G>& tile, Strip strip, const Partials<Pick>& picked,
                 const SharedVector<G, KEPT, i64>& wanted, const float (&values)[SIZE]) {
  constexpr int OVER_SPAN = OVER == COLUMNS ? SPAN : 1, KEPT_EXTENT = Direction<G, KEPT>::EXTENT;
  const u32 first = u32(tile.template origin<OVER>() + tile.template start<OVER>(strip)) / OVER_SPAN;
  bool hit = false;
  UNROLL for (int base = 0; base < KEPT_EXTENT; base += 32) {
    const u32 index = wanted.values[tile.template start<KEPT>(strip) + (base + threadIdx.x % 32) % KEPT_EXTENT];
    hit |= index - first < Direction<G, OVER>::EXTENT / OVER_SPAN;
  }
  if (__builtin_expect(!__any_sync(~0u, hit), true)) return;
  using Over = Direction<G, OVER>;
  UNROLL for (int k = 0; k < Direction<G, KEPT>::COUNT; ++k) {
    const u32 kept = tile.template position<KEPT>(strip, Over::element(0, k));
    const int offset =
        int(wanted.at(tile, strip, Over::element(0, k))) * OVER_SPAN - tile.template position<OVER>(strip, 0);
    float value;
    bool found = false;
    UNROLL for (int t = 0; t < Over::COUNT; ++t) {
      if (offset == Over::offset(t)) value = values[Over::element(t, k)], found = true;
    }
    if (found && kept < tile.template limit<KEPT>() && kept % (SPAN / OVER_SPAN) == 0) {
      picked.at(0, kept / (SPAN / OVER_SPAN)) = {value};
    }
  }
}

// A thread's elements of one group of TO columns, of which each run of FROM holds one value.
template <class D, int FROM, int TO> struct GroupLine {
  DEVICE bool whole() const { return FROM == 1; }
  DEVICE bool valid(int t) const { return D::offset(t) % FROM == 0; }
  DEVICE int index(int t) const { return D::lane_offset() % TO / FROM + D::offset(t) / FROM; }
};

// Reduces groups that fit in a warp's strip, and gives every element its group's state. No group crosses the edge.
template <class G, int FROM, int TO, class State, class T, int SIZE>
DEVICE void reduce_groups(State (&states)[SIZE], const T (&values)[SIZE]) {
  using D = Direction<G, COLUMNS>;
  static_assert(D::EXTENT % TO == 0);
  constexpr int MEMBERS = D::IS_J ? (TO <= 8 ? 2 : TO / 4) : (TO <= 8 ? 1 : 2);
  UNROLL for (int row = 0; row < Direction<G, ROWS>::COUNT; ++row) {
    UNROLL for (int first = 0; first < D::COUNT; first += MEMBERS) {
      T v[MEMBERS];
      UNROLL for (int t = 0; t < MEMBERS; ++t) v[t] = values[D::element(first + t, row)];
      State state;
      accumulate(state, v, GroupLine<D, FROM, TO>{});
      UNROLL for (int distance = D::IS_J ? 2 : 1; distance < 8; distance *= 2) {
        if (FROM <= distance && distance < TO) state.merge(exchange(state, D::IS_J ? distance / 2 : distance * 4));
      }
      UNROLL for (int t = 0; t < MEMBERS; ++t) states[D::element(first + t, row)] = state;
    }
  }
}

// Reduces groups of SPAN columns that take several strips of one tile, such as the heads of attention. At a group's
// first strip, `operand(strip, add)` is called for each of them, and passes that strip's values to `add`.
template <class G, class State, int SPAN> struct WideGroups {
  static_assert(!G::SWAPPED && SPAN % G::STRIP_J == 0 && G::J % SPAN == 0);
  using D = Direction<G, COLUMNS>;
  State rows[2];

  template <class Operand> DEVICE void reduce(Strip strip, Operand operand) {
    if (strip.along % (SPAN / G::STRIP_J)) return;
    rows[0] = rows[1] = State{};
    UNROLL for (int part = 0; part < SPAN / G::STRIP_J; ++part) {
      operand(Strip{strip.slab, strip.along + part}, [&](const auto& values) INLINE {
        UNROLL for (int row = 0; row < 2; ++row) {
          decltype(State::neutral()) v[D::COUNT];
          UNROLL for (int t = 0; t < D::COUNT; ++t) v[t] = values[D::element(t, row)];
          accumulate(rows[row], v, StripLine<D, 1, true>{part * G::STRIP_J, 0});
        }
      });
    }
    UNROLL for (State& state : rows) state.merge(exchange(state, 1)), state.merge(exchange(state, 2));
  }

  DEVICE const State& operator[](int e) const { return rows[Direction<G, ROWS>::place_in_line(e)]; }
};

}  // namespace fxfuse
