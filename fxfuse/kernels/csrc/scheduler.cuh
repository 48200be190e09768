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
// If the last wave has fewer tiles than there are clusters, it may be HELPED. The end of each such tile's K is then cut
// into jobs, for the clusters that would be idle. Unlike in stream-K, all of them are at the same few places along K at
// any time, and so still share their operands. Helpers wait for nobody, and are the CTAs that start first.
//
//      cluster 0  [ tile 0              ]           K:  [ owner             | job  ]
//      cluster 1  [ tile 1              ]
//      cluster 2  [ tile 2              ]
//      cluster 3  [ job 0 | job 1 | job 2 ]
//
// The tiles of a ROUTED product depend on its data, so they are read from a list; see routes.cuh.
//
// Nothing here touches the hardware, so the tests run it on the host.
#pragma once
#include "geometry.cuh"
#include "routes.cuh"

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
  u32 first_helped;       // the first tile of the last wave
  int jobs_each, job_blocks;
};

struct Corner { int i, j; };

// A CTA's or a warpgroup's part of a tile.
struct Work {
  int sample;  // or expert
  Corner corner;
  int first_block, end_block;  // of K
  int job = -1;                // the one that this is, or, for a tile that is helped, its first
  int end_row = 0;             // if ROUTED, where the expert's rows end

  DEVICE int blocks() const { return end_block - first_block; }
};

template <class G> struct Scheduler {
  const Problem& problem;
  const Routes routes;
  int rank;  // among the CTAs that multicast to each other
  int first_block, end_block;
  u32 first_tile, stride;

  // With DIVIDED_K the grid has a cluster for every tile, and no more CTAs in a cluster than blocks of K.
  DEVICE explicit Scheduler(const Problem& problem, int k_ctas = 1, int k_rank = 0, const Routes& routes = {})
      : problem(problem), routes(routes), rank(blockIdx.x % G::MULTICAST) {
    constexpr int UNIT = G::BLOCKS_AT_ONCE;
    const auto border = [&](int part) { return problem.blocks / UNIT * part / k_ctas * UNIT; };
    first_block = border(k_rank), end_block = border(k_rank + 1);
    const u32 ctas = G::MULTICAST * G::ROW_CTAS * k_ctas;
    stride = gridDim.x / ctas, first_tile = G::HELPED ? stride - 1 - blockIdx.x / ctas : blockIdx.x / ctas;
  }

  DEVICE static u32 place_in_row() { return blockIdx.x / G::MULTICAST % G::ROW_CTAS; }

  DEVICE bool exists(u32 tile) const { return tile < (G::ROUTED ? routes.counts->tiles : problem.tiles); }

  // This CTA's part of a tile.
  DEVICE Work work(u32 tile) const {
    if constexpr (G::ROUTED) {
      const Route route = routes.list[tile];
      const Corner corner{route.row + rank * G::CTA_I, route.column};
      return {route.expert, corner, 0, is_left_over(tile) ? 1 : end_block, -1, route.end_row};
    }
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
    const int j = (G::SWAPPED ? down : across + place_in_row()) * G::J;
    const int i = int(G::SWAPPED ? across : down) * G::CLUSTER_I + rank * G::CTA_I;
    if constexpr (G::LIVE_DEPTH) {
      return {0, {i, j}, 0, min((max(*routes.live_depth, 1) - 1) / G::BLOCK_K + 1, end_block)};
    }
    if (!G::HELPED || tile < problem.first_helped) return {sample, {i, j}, first_block, end_block};
    return {sample, {i, j}, 0, end_block - problem.jobs_each * problem.job_blocks, int(tile - problem.first_helped)};
  }
  // A tile's jobs are this far apart in number.
  DEVICE u32 helped() const { return problem.tiles - problem.first_helped; }

  // Calls `body(work)` for each of the CTA's jobs, which follow its tiles.
  template <class Body> DEVICE void each_job(Body body) const {
    if (first_tile < helped()) return;
    ROLLED for (u32 job = first_tile - helped(); job < helped() * problem.jobs_each; job += stride - helped()) {
      const u32 part = job / helped();
      Work piece = work(problem.first_helped + job - part * helped());
      piece.first_block = piece.end_block + part * problem.job_blocks;
      piece.end_block = piece.first_block + problem.job_blocks, piece.job = job;
      body(piece);
    }
  }

  // Calls `body(work)` with what is to be loaded for each of the CTA's tiles.
  template <class Body> DEVICE void each_tile(Body body) const {
    for (u32 tile = first_tile; exists(tile); tile += stride) {
      if constexpr (!G::ROUTED) body(work(tile));
      else body(is_left_over(tile) ? Work{0, {problem.m, (problem.n + 63) / 64 * 64}, 0, 1} : work(tile));
    }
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

  // The blocks in all the CTA's earlier turns. This one has `work`.
  DEVICE u32 blocks_before(u32 turn, const Work& work) const {
    if (!G::ROUTED || !is_left_over(tile_at(turn))) return turn * work.blocks();
    const u32 full_turns = (routes.counts->first_left_over + stride - 1 - first_tile) / stride;
    return full_turns * problem.blocks + turn - full_turns;
  }

 private:
  // Rows that no expert has take one block from beyond both operands' edges, where TMA gives zeros. A main loop cannot
  // be skipped, and under expert parallelism most rows may be such.
  DEVICE bool is_left_over(u32 tile) const { return tile >= routes.counts->first_left_over; }
  DEVICE u32 tile_at(u32 turn) const { return first_tile + turn * stride; }
};

}  // namespace fxfuse
