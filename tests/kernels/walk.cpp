// Runs scheduler.cuh on the host, for test_geometry.py. The arguments are a kernel's, in raw bytes on standard input.
//
//     walk divide                   reads pairs of a number and a Divisor; prints quotients and remainders
//     walk TILING CTAS CLUSTER      reads a Problem; prints the part that each warpgroup finishes, in its own order
//     walk TILING CTAS CLUSTER k    the same, but prints the range of K in each CTA's tiles and jobs
#include <cstdio>
#include <cstdlib>

#define __device__
#define __forceinline__ inline
#define asm(...)
float __uint_as_float(unsigned), fabsf(float);
unsigned __byte_perm(unsigned, unsigned, unsigned);
unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
struct { unsigned x; } blockIdx, gridDim;

#include "scheduler.cuh"
using namespace fxfuse;

template <class G> void walk(const Problem& problem, u32 ctas, u32 cluster) {
  gridDim.x = ctas;
  for (blockIdx.x = 0; blockIdx.x < ctas; ++blockIdx.x) {
    const int k_ctas = G::DIVIDED_K ? cluster : 1, k_rank = blockIdx.x % k_ctas;
    for (int warpgroup = 0; warpgroup < 2; ++warpgroup) {
      if (G::DIVIDED_K && k_rank != warpgroup) continue;  // it sends its sums to another CTA
      Scheduler<G>(problem, k_ctas, k_rank).each_part(warpgroup, [&](const Work& work, u32) {
        const auto [i, j] = work.corner;
        printf("%u %d %d %d\n", 2 * blockIdx.x + warpgroup, work.sample, G::SWAPPED ? j : i, G::SWAPPED ? i : j);
      });
    }
  }
}

template <class G> void cover(const Problem& problem, u32 ctas, u32 cluster) {
  gridDim.x = ctas;
  for (blockIdx.x = 0; blockIdx.x < ctas; ++blockIdx.x) {
    const Scheduler<G> scheduler(problem, G::DIVIDED_K ? cluster : 1, G::DIVIDED_K ? blockIdx.x % cluster : 0);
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
  if (!fread(&problem, sizeof problem, 1, stdin) || getchar() != EOF) return 1;  // the planner's is of another size
  WALKS[atoi(words[1])][count == 5](problem, atoi(words[2]), atoi(words[3]));
}
