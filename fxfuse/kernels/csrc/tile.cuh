// What an epilogue sees: a warpgroup's part of the product, in registers, a strip at a time.
//
// A strip is 16 x STRIP_J of each warp's accumulators. Element e of a thread lies at
//
//            j:  0   1   2   3   4   5   6   7 | 8   9  ...        i = lane / 4 + 8 (e / 2 % 2)
//     i = 0     e0  e1   .   .   .   .   .   . | e4  e5            j = 2 (lane % 4) + e % 2 + 8 (e / 4)
//     ...       lane 0  lane 1  lane 2  lane 3 | lane 0
//     i = 8     e2  e3   .   .   .   .   .   . | e6  e7
//
// A value that a group of columns shares is held by every element of the group.
#pragma once
#include "ptx.cuh"
#include "scheduler.cuh"

namespace fxfuse {

constexpr int WARPGROUP_THREADS = 128;

// Named barriers; 0 is __syncthreads.
constexpr int TURN_BARRIER = 1, WARPGROUP_BARRIER = 3;

// One axis of the product, in the accumulator's terms. A thread has a line of COUNT elements along it in each strip.
template <class G, Axis AXIS> struct Direction {
  static constexpr bool IS_J = (AXIS == COLUMNS) != G::SWAPPED;
  static constexpr int LENGTH = IS_J ? G::J : G::I;
  static constexpr int EXTENT = !IS_J ? 16 : G::STRIP_J;  // of a warp's strip
  static constexpr int COUNT = IS_J ? EXTENT / 4 : 2;
  static constexpr int PER_THREAD = (LENGTH + WARPGROUP_THREADS - 1) / WARPGROUP_THREADS;  // spread over the warpgroup

  // A thread's `e`th position of a vector; it may lie past the end. Along I, a warp has those of its own strips.
  DEVICE static int own_position(int e) {
    if constexpr (IS_J) return e * WARPGROUP_THREADS + threadIdx.x % WARPGROUP_THREADS;
    else return threadIdx.x / 16 % 2 * 64 + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16;
  }

  DEVICE static constexpr int place_in_line(int e) { return IS_J ? e / 4 * 2 + e % 2 : e / 2 % 2; }
  DEVICE static constexpr int offset(int t) { return IS_J ? t / 2 * 8 + t % 2 : t * 8; }
  DEVICE static int lane_offset() { return IS_J ? threadIdx.x % 4 * 2 : threadIdx.x % 32 / 4; }
  // The element that is `t`th in the line that is `other`th along the other axis.
  DEVICE static constexpr int element(int t, int other) {
    return IS_J ? t / 2 * 4 + other * 2 + t % 2 : other / 2 * 4 + t * 2 + other % 2;
  }
};

// The `along`th strip of a slab of 64 positions along I.
struct Strip { int slab, along; };
// INSIDE says that no edge of the product cuts a reduction short.
template <bool INSIDE> struct MaskedStrip : Strip {};
// The edges of the product that reductions run into, as bits.
constexpr int BOTTOM_EDGE = 1, RIGHT_EDGE = 2;

// What a warp keeps from tile to tile: its places in shared memory, and counts that say whose turn it is there.
struct Own {
  u32 patches, stream_barriers;  // see patches.cuh
  u32 cluster_barriers;          // the warpgroup's, for rows.cuh or for a divided K
  u32 stores = 0, tiles = 0;
};

// Only a routed tile has this member: even unused, it would change how the other kernels' registers are allotted.
template <bool ROUTED> struct RowsEnd { DEVICE RowsEnd(int) {} };
template <> struct RowsEnd<true> { int end_row; };

template <class Geo> struct Tile : RowsEnd<Geo::ROUTED> {
  using G = Geo;
  static constexpr int STRIP_J = G::STRIP_J, STRIPS_ALONG_J = G::J / STRIP_J;
  static constexpr int SLABS = G::I / 64, STRIP_SIZE = STRIP_J / 2;

  const Problem& problem;
  const int sample;
  const Corner corner;
  const int warp;  // 0 to 7, the same in all lanes
  Own& own;
  // Left undefined, the last tile's would count as live, and an epilogue could not reuse the registers it has drained.
  typename G::Accumulators acc = {};

  DEVICE Tile(const Problem& problem, const Work& work, int warp, Own& own)
      : RowsEnd<G::ROUTED>{work.end_row}, problem(problem), sample(work.sample), corner(work.corner), warp(warp),
        own(own) {}

  template <Axis AXIS> DEVICE int origin() const { return Direction<G, AXIS>::IS_J ? corner.j : corner.i; }
  template <Axis AXIS> DEVICE int limit() const {
    if constexpr (G::ROUTED && AXIS == ROWS) return this->end_row;
    else return AXIS == ROWS ? problem.m : problem.n;
  }

  // Where the warp's strip starts within the tile, and where a thread's element of it lies.
  template <Axis AXIS> DEVICE int start(Strip strip) const {
    return Direction<G, AXIS>::IS_J ? strip.along * STRIP_J : strip.slab * 64 + warp % 4 * 16;
  }
  template <Axis AXIS> DEVICE int local(Strip strip, int e) const {
    using D = Direction<G, AXIS>;
    return start<AXIS>(strip) + D::lane_offset() + D::offset(D::place_in_line(e));
  }
  template <Axis AXIS> DEVICE int position(Strip strip, int e) const { return origin<AXIS>() + local<AXIS>(strip, e); }
  // How many positions lie between the start of the warp's strip and the edge of the product.
  template <Axis AXIS> DEVICE int room(Strip strip) const {
    return limit<AXIS>() - origin<AXIS>() - start<AXIS>(strip);
  }

  DEVICE float product(int which, Strip strip, int e) const {
    const int first = strip.along * STRIP_SIZE;
    return G::SWAPPED ? acc[which][first + e] : acc[0][which * G::J / 2 + first + e];
  }

  // Where a tile holds whole groups of halves, a thread's elements hold them too, so both of these are settled as
  // the kernel compiles. Four of its elements span eight columns, and the two columns of a pair are two elements.
  template <int HALF> static constexpr int OWN_HALF = HALF == 1 ? 1 : HALF / 2;
  template <int HALF> DEVICE static bool in_first_half(Strip strip, int e) {
    static_assert(!G::SWAPPED && G::J % (2 * HALF) == 0 && (HALF == 1 || HALF % 8 == 0));
    return fxfuse::in_first_half<OWN_HALF<HALF>>(strip.along * STRIP_SIZE + e);
  }
  template <int HALF> DEVICE float partner(int which, Strip strip, int e) const {
    return product(which, strip, in_first_half<HALF>(strip, e) ? e + OWN_HALF<HALF> : e - OWN_HALF<HALF>);
  }

  // Puts values in the place of the first product, for a second pass over the strips. The first must say KEEPS.
  DEVICE void keep(Strip strip, const float (&values)[STRIP_SIZE]) {
    UNROLL for (int e = 0; e < STRIP_SIZE; ++e) acc[0][strip.along * STRIP_SIZE + e] = values[e];
    __syncwarp();  // or ptxas starts on later strips, and runs out of registers
  }

  // Tiles at the EDGES get their own copy of the body. Each scheduler has one warp of this warpgroup, so the other
  // tiles need straight code: a branch around every mask doubles the time of a reduction.
  template <int EDGES = 0, bool KEEPS = false, class Body> DEVICE void each_strip(Body body) {
    if ((!(EDGES & BOTTOM_EDGE) || origin<ROWS>() + Direction<G, ROWS>::LENGTH <= problem.m) &&
        (!(EDGES & RIGHT_EDGE) || origin<COLUMNS>() + Direction<G, COLUMNS>::LENGTH <= problem.n)) {
      each_slab<true, KEEPS>(body);
    } else {
      each_slab<false, KEEPS>(body);
    }
  }

  // Where two copies of a long epilogue would overflow the instruction cache, one serves both slabs: the second moves
  // into the registers of the first. In unrolled code those moves are only changes of name.
  template <bool INSIDE, bool KEEPS, class Body> DEVICE void each_slab(Body body) {
#pragma unroll (G::UNROLLED_SLABS ? SLABS : 1)
    for (int slab = 0; slab < SLABS; ++slab) {
      UNROLL for (int along = 0; along < STRIPS_ALONG_J; ++along) body(MaskedStrip<INSIDE>{slab, along});
      if (slab == SLABS - 1 && !KEEPS) break;
      UNROLL for (int e = 0; e < G::WIDTH / 2; ++e) {
        const float done = acc[0][e];
        acc[0][e] = acc[SLABS - 1][e];
        if constexpr (KEEPS) acc[SLABS - 1][e] = done;
      }
    }
  }

  DEVICE void sync() const { barrier_sync<WARPGROUP_THREADS>(WARPGROUP_BARRIER + warp / 4); }
};

}  // namespace fxfuse
