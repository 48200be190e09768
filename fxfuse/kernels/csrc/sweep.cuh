// The kernels that follow the matmul. A team of threads owns one segment of a sample's product: a row, a column, a
// group of columns in a row, or everything. It merges the segment's partial states, and sweeps over its elements.
#pragma once
#include "ptx.cuh"
#include "states.cuh"

namespace fxfuse {

template <int BYTES> struct Word { using Type = uint4; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<4> { using Type = u32; };
template <> struct Word<2> { using Type = u16; };
template <> struct Word<1> { using Type = unsigned char; };

// An EARLY read goes past L1, which may hold stale lines until `follow_previous_kernel` returns.
template <bool EARLY, class T> DEVICE T read(const T& from) {
  if constexpr (EARLY) {
    using W = typename Word<alignof(T)>::Type;
    W words[sizeof(T) / sizeof(W)];
    UNROLL for (int w = 0; w < sizeof(T) / sizeof(W); ++w) words[w] = __ldcg(reinterpret_cast<const W*>(&from) + w);
    T value;
    memcpy(&value, words, sizeof(T));
    return value;
  } else {
    return from;
  }
}

// What a segment's length is known to be a multiple of.
enum Fit { ELEMENTS, VECTORS, WHOLE_STEPS };

// What one thread takes in one step of a sweep along AXIS: PIECES of VECTOR adjacent elements, GAP apart.
// A Run is also the Line that states ask for.
template <Axis AXIS, int VECTOR, int PIECES, Fit FIT, int GAP> struct Run {
  static constexpr int SIZE = VECTOR * PIECES, STEP = GAP * PIECES;
  static constexpr bool RAGGED = FIT == ELEMENTS;
  int row, column;  // of the segment's first element
  int first, length;

  DEVICE explicit operator bool() const { return first < length; }
  DEVICE bool advance() { return (first += STEP) < length; }

  DEVICE int index(int t) const { return first + t / VECTOR * GAP + t % VECTOR; }
  DEVICE bool valid(int t) const { return FIT == WHOLE_STEPS || index(RAGGED ? t : t / VECTOR * VECTOR) < length; }
  DEVICE bool whole() const { return valid(SIZE - 1); }
  DEVICE int column_of(int t) const { return AXIS == ROWS ? column : column + index(t); }

  // RATIO elements of the sweep share one of the tensor.
  template <int RATIO = 1, class From> DEVICE auto& element(const From& tensor, int index) const {
    return AXIS == ROWS ? tensor.at(index, u32(column) / RATIO) : tensor.at(row, u32(column + index) / RATIO);
  }

  template <class T, int COUNT> struct Loaded {
    Packet<T, COUNT> packets[SIZE / COUNT];
    DEVICE auto operator[](int t) const { return packets[t / COUNT][t % COUNT]; }
  };

  // What positions past the end read is unspecified.
  template <int RATIO = 1, bool EARLY = false, class T, bool ALIGNED, int PERIOD, int HALF>
  DEVICE auto load(const Tensor<T, ALIGNED, PERIOD, HALF>& tensor) const {
    constexpr int COUNT = ALIGNED && RATIO == 1 ? VECTOR : 1;
    Loaded<T, COUNT> loaded = {};
    UNROLL for (int t = 0; t < SIZE; t += COUNT) {
      auto& packet = loaded.packets[t / COUNT];
      if (RATIO % VECTOR == 0 && t % VECTOR > 0) {  // one element serves the whole piece
        packet = loaded.packets[t - 1];
      } else if (valid(t + COUNT - 1)) {
        packet = read<EARLY>(reinterpret_cast<Packet<T, COUNT>&>(element<RATIO>(tensor, index(t))));
      } else if (RAGGED && valid(t)) {
        decltype(widen(T{})) wide[COUNT];
        UNROLL for (int e = 0; e < COUNT; ++e) {
          wide[e] = widen(read<EARLY>(element(tensor, min(index(t + e), length - 1))));
        }
        packet = Packet<T, COUNT>::of(wide);
      }
    }
    return loaded;
  }

  // For a kernel that has not yet waited for the one before it.
  template <class From> DEVICE auto load_early(const From& tensor) const { return load<1, true>(tensor); }

  template <class State, class Values, class... Operands>
  DEVICE void add(State& state, const Values& values, Operands... operands) const {
    decltype(State::neutral()) v[SIZE];
    UNROLL for (int t = 0; t < SIZE; ++t) v[t] = values[t];
    accumulate(state, v, *this, operands...);
  }

  template <class T, bool ALIGNED, class Values>
  DEVICE void store(const Tensor<T, ALIGNED>& tensor, const Values& source) const {
    if (!*this) return;
    decltype(widen(T{})) values[SIZE];
    UNROLL for (int t = 0; t < SIZE; ++t) values[t] = source[t];
    UNROLL for (int t = 0; t < SIZE; t += VECTOR) {
      if (ALIGNED && valid(t + VECTOR - 1)) {
        reinterpret_cast<Packet<T, VECTOR>&>(element(tensor, index(t))) = Packet<T, VECTOR>::of(values + t);
      } else if ((RAGGED || !ALIGNED) && valid(t)) {
        UNROLL for (int e = t; e < t + VECTOR; ++e) {
          if (valid(e)) element(tensor, index(e)) = narrow<T>(values[e]);
        }
      }
    }
  }
};

// Teams of SIZE threads in a CTA of THREADS. Members are adjacent threads, or, if INTERLEAVED, adjacent threads belong
// to adjacent segments: whichever makes neighbours read neighbouring memory.
template <int SIZE, int THREADS, bool INTERLEAVED> struct Team {
  static constexpr int TEAMS = THREADS / SIZE, SPACING = INTERLEAVED ? TEAMS : 1;
  int member, sample, row, column;
  bool present;  // a team past the last segment repeats it, to keep the barriers whole, and writes nothing

  // Each sample has `rows` x `columns` segments.
  DEVICE Team(int rows, int columns, int samples = 1) : member(threadIdx.x / SPACING % SIZE) {
    // Backwards: the rows that the matmul wrote last are still in L2, and the next one will start with the first.
    const u64 wanted =
        u64(gridDim.x - 1 - blockIdx.x) * TEAMS + (INTERLEAVED ? threadIdx.x % TEAMS : threadIdx.x / SIZE);
    const u64 each = u64(rows) * columns, all = each * samples;
    present = wanted < all;
    const u64 number = present ? wanted : all - 1;
    sample = samples == 1 ? 0 : number / each;
    const u64 segment = number - sample * each;
    row = columns == 1 ? segment : rows == 1 ? 0 : segment / u32(columns);
    column = columns == 1 ? 0 : segment - u64(row) * columns;
  }

  // RATIO segments share an element of the tensor.
  template <int RATIO = 1, class From> DEVICE auto load(const From& tensor) const {
    return widen(tensor.at(row, u32(column) / RATIO));
  }
  template <class T, bool ALIGNED, class Wide> DEVICE void store(const Tensor<T, ALIGNED>& tensor, Wide value) const {
    if (present && member == 0) tensor.at(row, column) = narrow<T>(value);
  }

  template <Axis AXIS, int VECTOR, int PIECES, Fit FIT> DEVICE auto sweep(int length) const {
    return Run<AXIS, VECTOR, PIECES, FIT, SIZE * VECTOR>{row, AXIS == ROWS ? column : column * length,
                                                         member * VECTOR, present ? length : 0};
  }

  // Merges the members' states, and gives each of them the same result.
  template <int MEMBERS = SIZE, class State> DEVICE State combine(State state) const {
    constexpr int WARP_MEMBERS = SPACING >= 32 ? 1 : MEMBERS * SPACING > 32 ? 32 / SPACING : MEMBERS;
    UNROLL for (int distance = 1; distance < WARP_MEMBERS; distance *= 2) {
      const State other = exchange(state, distance * SPACING);
      const bool upper = sizeof(State) > 4 && member & distance;  // states of one word merge alike in either order
      State lower = select(upper, other, state);
      lower.merge(select(upper, state, other));
      state = lower;
    }
    if constexpr (MEMBERS > WARP_MEMBERS) {
      constexpr int WARPS = MEMBERS / WARP_MEMBERS;
      __shared__ __align__(16) char memory[TEAMS * WARPS * sizeof(State)];
      State* const states = reinterpret_cast<State*>(memory) + (INTERLEAVED ? threadIdx.x % TEAMS : threadIdx.x / SIZE);
      __syncthreads();  // an earlier call may still be reading
      if (member % WARP_MEMBERS == 0) states[member / WARP_MEMBERS * TEAMS] = state;
      __syncthreads();
      if constexpr (INTERLEAVED) {
        state = states[0];
        UNROLL for (int warp = 1; warp < WARPS; ++warp) state.merge(states[warp * TEAMS]);
      } else {
        state = combine<WARPS>(states[member % WARPS * TEAMS]);
      }
    }
    return state;
  }

  // The state of a segment that the team holds in one step.
  template <class State, class Step, class Values, class... Operands>
  DEVICE State reduce(const Step& run, const Values& values, Operands... operands) const {
    if constexpr (same<State, MaxSumExp>) {
      // With the maximum known first, no merge has to rescale, and the compiler finds these terms again in a softmax.
      const float top = reduce<Max>(run, values).best;
      float terms[Step::SIZE];
      UNROLL for (int t = 0; t < Step::SIZE; ++t) terms[t] = exponential(values[t] - top);
      const float sum = reduce<Sum>(run, terms).value;
      return {top, fabsf(top) == INF ? fmaxf(top, 0.f) : sum};
    } else {
      State state;
      run.add(state, values, operands...);
      return combine(state);
    }
  }

  // Every run of MEMBERS threads merges the slots for itself, which for few slots is quicker than sharing the result.
  // Where it takes a whole warp, the first does it for the rest. A thread loads LOADS slots at once.
  template <int MEMBERS, int LOADS, class State> DEVICE State merge(const Partials<State>& partials) const {
    constexpr bool DELEGATED = !INTERLEAVED && MEMBERS == 32 && SIZE > 32;
    State state;
    if (!DELEGATED || member < 32) {
      ROLLED for (u32 first = member % MEMBERS; first < partials.slots.value; first += LOADS * MEMBERS) {
        State loaded[LOADS];
        UNROLL for (int b = 0; b < LOADS; ++b) {
          if (first + b * MEMBERS < partials.slots.value) loaded[b] = partials.at(first + b * MEMBERS, row + column);
        }
        state.merge(tree<LOADS>(loaded, [](State a, State b) { return a.merge(b), a; }));
      }
      state = combine<MEMBERS>(state);
    }
    if constexpr (DELEGATED) {
      __shared__ __align__(16) char memory[TEAMS * sizeof(State)];
      State& shared = reinterpret_cast<State*>(memory)[threadIdx.x / SIZE];
      __syncthreads();  // an earlier call may still be reading
      if (member == 0) shared = state;
      __syncthreads();
      state = shared;
    }
    return state;
  }
};

}  // namespace fxfuse
