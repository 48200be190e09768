// The tiles of a routed product, in which each run of rows has an expert's matrix.
//
// Where the runs end is known only on the device, so a small kernel lists the tiles for the matmul. Each expert's are
// numbered in bands, as in scheduler.cuh, and start at its first row. Its last ones overhang the next expert's rows,
// which they compute and do not store. The rows that are left over after the last expert come last, as one more run.
//
//     rows      | expert 0            | expert 2  | left over |       expert 1 has no rows, and so no tiles
//     tiles     [ 0     ][ 1     ][ 2     ]
//                                     [ 3     ][ 4     ]
//                                                 [ 5     ][ 6     ]
//
// Live rows are the run of a single expert, and those left over get no tiles.
//
// Nothing here touches the hardware, so the tests run it on the host.
#pragma once
#include "types.cuh"

namespace fxfuse {

struct alignas(16) Route { int expert, row, end_row, column; };

struct Routes {
  struct Counts { u32 tiles, first_left_over; };
  Counts* counts;
  Route* list;
  const int* live_depth;  // in place of the others, if it is K whose end only the device knows
};

struct Routing {
  int experts, m;
  int tile_rows, tile_columns;  // the first is a power of two
  int across, band;             // in tiles
  int lists_left_over;
};

// Writes this tile's Route, if there are so many tiles. Whatever `ends` holds, no row is in two runs, or past M.
DEVICE void list_route(const Routes& routes, const int* ends, const Routing& routing, u32 tile) {
  const int shift = __ffs(routing.tile_rows) - 1;
  const auto height_of = [&](int rows) { return u32(rows + routing.tile_rows - 1) >> shift; };
  Route route{};
  u32 tiles = 0, before = 0, rest = 0;
  for (int expert = 0, row = 0; expert <= routing.experts; ++expert) {
    const int wanted = expert < routing.experts ? ends[expert] : routing.lists_left_over ? routing.m : 0;
    const int end_row = min(max(wanted, row), routing.m);
    before = tiles, tiles += height_of(end_row - row) * routing.across;
    if (before <= tile && tile < tiles) route = {expert, row, end_row}, rest = tile - before;
    row = end_row;
  }
  if (tile == 0) *routes.counts = {tiles, before};
  if (tile >= tiles) return;

  const u32 above = rest / (routing.band * routing.across) * routing.band;
  const u32 height = min(u32(routing.band), height_of(route.end_row - route.row) - above);
  rest -= above * routing.across;
  route.row += (above + rest % height) * routing.tile_rows, route.column = rest / height * routing.tile_columns;
  routes.list[tile] = route;
}

}  // namespace fxfuse
