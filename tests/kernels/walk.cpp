// Runs scheduler.cuh on the host, for test_geometry.py. The arguments are a kernel's, in raw bytes on standard input.
//
//     walk divide                   reads pairs of a number and a Divisor; prints quotients and remainders
//     walk TILING CTAS CLUSTER      reads a Problem; prints the part that each warpgroup finishes, in its own order
//     walk TILING CTAS CLUSTER k    the same, but prints the range of K in each CTA's tiles and jobs
//
// With a routed tiling, a Routing and the ends follow the Problem, and each line also says where the part's rows end,
// its blocks, and how many the CTA has had before.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#define __device__
#define __forceinline__ inline
#define asm(...)
#define __ffs __builtin_ffs
using std::max, std::min;
float __uint_as_float(unsigned), fabsf(float);
unsigned __byte_perm(unsigned, unsigned, unsigned);
unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
struct { unsigned x; } blockIdx, gridDim;

#include "scheduler.cuh"
using namespace fxfuse;

Routes routes;

template <class G> void walk(const Problem& problem, u32 ctas, u32 cluster) {
  gridDim.x = ctas;
  for (blockIdx.x = 0; blockIdx.x < ctas; ++blockIdx.x) {
    const int k_ctas = G::DIVIDED_K ? cluster : 1, k_rank = blockIdx.x % k_ctas;
    for (int warpgroup = 0; warpgroup < 2; ++warpgroup) {
      if (G::DIVIDED_K && k_rank != warpgroup) continue;  // it sends its sums to another CTA
      const Scheduler<G> scheduler(problem, k_ctas, k_rank, routes);
      scheduler.each_part(warpgroup, [&](const Work& work, u32 turn) {
        const auto [i, j] = work.corner;
        printf("%u %d %d %d", 2 * blockIdx.x + warpgroup, work.sample, G::SWAPPED ? j : i, G::SWAPPED ? i : j);
        if (G::ROUTED) printf(" %d %d %u", work.end_row, work.blocks(), scheduler.blocks_before(turn, work));
        puts("");
      });
    }
  }
}

template <class G> void cover(const Problem& problem, u32 ctas, u32 cluster) {
  gridDim.x = ctas;
  for (blockIdx.x = 0; blockIdx.x < ctas; ++blockIdx.x) {
    const Scheduler<G> scheduler(problem, G::DIVIDED_K ? cluster : 1, G::DIVIDED_K ? blockIdx.x % cluster : 0, routes);
    const auto print = [&](const Work& work) {
      const auto [i, j] = work.corner;
      printf("%d %d %d %d %d %u %d\n", work.sample, i, j, work.first_block, work.end_block, blockIdx.x, work.job);
    };
    scheduler.each_tile(print);
    if (G::HELPED) scheduler.each_job(print);
  }
}

using Walk = void(const Problem&, u32, u32);
#include "tilings.h"  // the Tilings that the planner wrote, and WALKS, which has `walk` and `cover` for each

int main(int count, char** words) {
  if (count == 2) {
    struct { u32 n; Divisor by; } pair;
    while (fread(&pair, sizeof pair, 1, stdin)) printf("%u %u\n", pair.n / pair.by, pair.n % pair.by);
    return 0;
  }
  Problem problem;
  Routing routing;
  Routes::Counts counts;
  std::vector<Route> list;
  if (!fread(&problem, sizeof problem, 1, stdin)) return 1;
  if (const size_t bytes = fread(&routing, 1, sizeof routing, stdin)) {
    if (bytes != sizeof routing) return 1;
    std::vector<int> ends(routing.experts + 1);  // and then the room that the planner leaves for Routes
    if (fread(ends.data(), sizeof(int), ends.size(), stdin) != ends.size()) return 1;
    list.resize(ends.back());
    routes = {&counts, list.data()};
    for (u32 tile = 0; tile < list.size(); ++tile) list_route(routes, ends.data(), routing, tile);
    if (counts.tiles > list.size()) return 2;
  }
  if (getchar() != EOF) return 1;  // the planner's structs are of another size
  WALKS[atoi(words[1])][count == 5](problem, atoi(words[2]), atoi(words[3]));
}
