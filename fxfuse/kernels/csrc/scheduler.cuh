// Which CTA computes which tile, and when. Both main loops, and whatever loads for them, ask here.
//
// A tile is what one cluster computes at a time. Tiles are numbered down a band of rows before going across, so that
// those in flight share their operands in L2. Of C clusters, number c takes tiles c, c + C, c + 2C, and so on.
//
//      0  2  4  6       a band of height 2
//      1  3  5  7
//      8  9 10 11       the last band may be lower
//
// No tile crosses samples. Their grids of tiles are walked as one grid, in which they lie one below the other, or
// SIDE_BY_SIDE if they share the left operand. Either way L2 serves a shared operand as it would in one large product.
//
// Nothing here touches the hardware, so the tests run it on the host.
#pragma once
#include "geometry.cuh"

namespace fxfuse {

// How soon L2 may evict each kind of data, as `createpolicy` encodes it.
struct Policies { u64 a, b, streams, stores; };

struct Problem {
  Policies policies;
  int m, n;    // of one sample
  int blocks;  // of K, in all the terms of a sum
  u32 tiles;   // of all samples
  Divisor band_tiles, band_height, last_height;
  Divisor sample_length;  // the height of one sample's grid, or its width if SIDE_BY_SIDE
};

struct Corner { int i, j; };

// A CTA's or a warpgroup's part of a tile.
struct Work {
  int sample;
  Corner corner;
  int first_block, end_block;  // of K

  DEVICE int blocks() const { return end_block - first_block; }
};

template <class G> struct Scheduler {
  const Problem& problem;
  int rank;  // among the CTAs that multicast to each other
  int first_block, end_block;
  u32 first_tile, stride;

  // With DIVIDED_K the grid has a cluster for every tile, and no more CTAs in a cluster than blocks of K.
  DEVICE explicit Scheduler(const Problem& problem, int k_ctas = 1, int k_rank = 0)
      : problem(problem), rank(blockIdx.x % G::MULTICAST) {
    first_block = problem.blocks * k_rank / k_ctas, end_block = problem.blocks * (k_rank + 1) / k_ctas;
    const u32 ctas = G::MULTICAST * G::ROW_CTAS * k_ctas;
    first_tile = blockIdx.x / ctas, stride = gridDim.x / ctas;
  }

  DEVICE bool exists(u32 tile) const { return tile < problem.tiles; }

  // This CTA's part of a tile.
  DEVICE Work work(u32 tile) const {
    const u32 band = tile / problem.band_tiles, rest = tile % problem.band_tiles;
    const bool last = (band + 1) * problem.band_tiles.value > problem.tiles;
    u32 across = last ? rest / problem.last_height : rest / problem.band_height;
    u32 down = band * problem.band_height.value + rest -
               across * (last ? problem.last_height.value : problem.band_height.value);
    int sample = 0;
    if constexpr (G::BATCHED) {
      u32& position = G::SIDE_BY_SIDE ? across : down;
      sample = position / problem.sample_length;
      position = position % problem.sample_length;
    }
    const int j = (G::SWAPPED ? down : across + blockIdx.x % G::ROW_CTAS) * G::J;
    const int i = int(G::SWAPPED ? across : down) * G::CLUSTER_I + rank * G::CTA_I;
    return {sample, {i, j}, first_block, end_block};
  }

  // Calls `body(work)` for each of the CTA's tiles.
  template <class Body> DEVICE void each_tile(Body body) const {
    for (u32 tile = first_tile; exists(tile); tile += stride) body(work(tile));
  }

  // Calls `body(work, turn)` for each part that this warpgroup computes. `turn` counts the CTA's tiles: in ping-pong a
  // warpgroup takes every other one, and otherwise half of each.
  template <class Body> DEVICE void each_part(int warpgroup, Body body) const {
    for (u32 turn = G::PINGPONG ? warpgroup : 0; exists(tile_at(turn)); turn += G::PINGPONG ? 2 : 1) {
      Work part = work(tile_at(turn));
      if constexpr (!G::PINGPONG) part.corner.i += warpgroup * G::I;
      body(part, turn);
    }
  }
  DEVICE bool has_turn_after(u32 turn) const { return exists(tile_at(turn) + stride); }

 private:
  DEVICE u32 tile_at(u32 turn) const { return first_tile + turn * stride; }
};

}  // namespace fxfuse
