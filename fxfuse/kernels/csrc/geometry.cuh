// How the product is cut into tiles.
//
// Tensor cores compute A * Bᵀ. The accumulator's axis I runs along A, and J along B. Normally A is the left operand,
// so I is the product's rows; when SWAPPED, A is the right operand and I is the product's columns.
#pragma once
#include "types.cuh"

namespace fxfuse {

// The ways to multiply float32 operands. See split.cuh and scaled.cuh.
struct tf32 { u32 bits; };
struct split_f32 { u32 bits; };
struct scaled_f32 { u32 bits; };
// Two 8-bit operands, whose types may differ.
template <class A, class B> struct Bytes { char bits; };

// A Tiling is generated, with these members:
//     Operand                 bf16, f16, tf32, split_f32, scaled_f32 or Bytes
//     Narrow                  i8, e4m3 or e5m2 if that is how A lies in memory, and else void; see widen.cuh
//     PROMOTE_EVERY           if not 0, the tensor cores sum only so many blocks at a time; see mainloop.cuh
//     SLABS, WIDTH            a warpgroup accumulates SLABS slabs of 64 x WIDTH
//     PRODUCTS                1, or 2 that share the left operand and halve the tile's columns
//     SWAPPED                 see above
//     PINGPONG                whether the two warpgroups take alternate tiles, or halves of one
//     MULTICAST               CTAs that are neighbours along I and share their loads of B
//     DIVIDED_K               whether the CTAs of a cluster share one tile, and divide K
//     HELPED                  whether clusters that the last wave leaves idle help with it; see scheduler.cuh
//     ROW_CTAS                CTAs that are neighbours along J and together hold whole rows; see rows.cuh
//     RELAYED                 whether those reach each other through global memory, and not as a cluster
//     LETTERS                 how many of theirs a thread then reads at once
//     A_K_MAJOR, B_K_MAJOR    whether an operand is contiguous along K
//     BATCHED, SIDE_BY_SIDE   whether there are several samples, and how they are walked; see scheduler.cuh
//     ROUTED                  whether runs of rows each have an expert's B; see routes.cuh
//     LIVE_DEPTH              whether a count in memory says how much of K is summed
//     REDOES                  whether the kernel runs only if the scaled product before it failed its guard
//     PRESCALED               whether A of a scaled product is read from a copy, as B is; see pack_scaled.cuh
//     PACE                    if not 0, the CTAs wait for each other after so many blocks; see pacer.cuh
//     BAYS                    blocks of K in flight
//     STRIP_J                 16, 32 or 64; see tile.cuh
//     SPARE_STRIPS            whether reductions drop whole strips past the right edge, which then needs no mask
//     UNROLLED_SLABS          whether each slab has its own copy of the epilogue; see tile.cuh
//     PATCHES, STORE_PATCHES, STREAMS, STREAM_DEPTH    see patches.cuh
template <class Tiling> struct Geometry : Tiling {
  using T = Tiling;
  static constexpr bool SPLIT = same<typename T::Operand, split_f32>, SCALED = same<typename T::Operand, scaled_f32>;
  static constexpr bool WIDENED = !same<typename T::Narrow, void>;
  static constexpr int BLOCKS_AT_ONCE = SCALED ? 2 : 1;
  static constexpr int BLOCK_K = 128 / sizeof(typename T::Operand);
  static constexpr int A_PRODUCTS = T::SWAPPED ? T::PRODUCTS : 1, B_PRODUCTS = T::PRODUCTS / A_PRODUCTS;
  static constexpr int WARPGROUPS = T::PINGPONG ? 1 : 2;  // warpgroups on one tile
  static constexpr int I = 64 * T::SLABS / A_PRODUCTS, J = T::WIDTH / B_PRODUCTS;  // what one warpgroup finishes
  static constexpr int CTA_I = WARPGROUPS * I, CLUSTER_I = T::MULTICAST * CTA_I;
  static constexpr int A_ROW = WIDENED ? 64 : 128;  // bytes
  static constexpr int A_BYTES = WARPGROUPS * T::SLABS * 64 * A_ROW, B_BYTES = T::WIDTH * 128;
  static constexpr int BAY_BYTES = A_BYTES + B_BYTES * (SPLIT ? 2 : 1);

  using Accumulators = float[T::SLABS][T::WIDTH / 2];

  // Accumulators travel in fours.
  DEVICE static float* quad(Accumulators& acc, int q) { return acc[q / (T::WIDTH / 8)] + q % (T::WIDTH / 8) * 4; }
  template <class Quad> DEVICE static void add_quad(Accumulators& acc, int q, Quad v) {
    float* const to = quad(acc, q);
    to[0] += v.x, to[1] += v.y, to[2] += v.z, to[3] += v.w;
  }

  // Where A's slabs lie in a bay: the first of a warpgroup, and the distance to its next.
  DEVICE static int first_slab(int warpgroup) { return T::PINGPONG ? 0 : warpgroup * I * A_ROW; }
  static constexpr int SLAB_STRIDE = (A_PRODUCTS == 2 ? CTA_I : 64) * A_ROW;
};

// A product may be a sum of terms, which follow each other along K, each with whole blocks. A kernel is given them as
// a function: `terms(body)` calls `body(a, b, first_block, end_block)` for each, where `a` and `b` are Sides.
//
// The operands of A or of B: one, named twice, or one for each of two products. Their types differ if only one is
// batched.
template <class First, class Last> struct Side {
  const First& first;
  const Last& last;

  // Calls `body(product, operand)` for each.
  template <int PRODUCTS, class Body> DEVICE void each(Body body) const {
    body(0, first);
    if constexpr (PRODUCTS == 2) body(1, last);
  }
};
template <class First, class Last> DEVICE Side<First, Last> side(const First& first, const Last& last) {
  return {first, last};
}

}  // namespace fxfuse
