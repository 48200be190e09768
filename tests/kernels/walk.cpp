// Runs geometry.cuh on the host, for test_geometry.py. The arguments are a kernel's, in raw bytes on standard input.
//
//     walk divide                   reads pairs of a number and a Divisor; prints quotients and remainders
//     walk TILING BLOCKS CLUSTER    reads a Problem; prints the part that each warpgroup finishes, in its own order
#include <cstdio>
#include <cstdlib>

#define __device__
#define __forceinline__ inline
#define asm(...)
float __uint_as_float(unsigned);
unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
struct { unsigned x; } blockIdx;

#include "geometry.cuh"
using namespace fxfuse;

// These loops stand for those of gemm.cuh and portable.cuh, which are too close to the hardware to compile here.
template <class G> void walk(const Problem& problem, u32 blocks, u32 cluster) {
  const u32 stride = blocks / cluster, turns = G::PINGPONG ? 2 : 1;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (u32 group = 0; group < 2; ++group) {
      if (G::SPLIT_K && blockIdx.x % cluster != group) continue;  // it sends its sums to another CTA
      for (u32 tile = blockIdx.x / cluster + group % turns * stride; tile < problem.tiles; tile += turns * stride) {
        auto [i, j] = problem.corner<G>(tile, blockIdx.x % G::MULTICAST);
        if (!G::PINGPONG) i += group * G::I;
        printf("%u %d %d\n", 2 * blockIdx.x + group, G::SWAPPED ? j : i, G::SWAPPED ? i : j);
      }
    }
  }
}

using Walk = void(const Problem&, u32, u32);
#include "tilings.h"  // the Tilings that the planner wrote, and WALKS, which has `walk` for each

int main(int count, char** words) {
  if (count == 2) {
    struct { u32 n; Divisor by; } pair;
    while (fread(&pair, sizeof pair, 1, stdin)) printf("%u %u\n", pair.n / pair.by, pair.n % pair.by);
    return 0;
  }
  Problem problem;
  if (!fread(&problem, sizeof problem, 1, stdin) || getchar() != EOF) return 1;  // the planner's is of another size
  WALKS[atoi(words[1])](problem, atoi(words[2]), atoi(words[3]));
}
