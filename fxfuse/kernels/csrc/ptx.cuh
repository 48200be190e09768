// One wrapper for each PTX instruction that C++ cannot spell. Shared memory is addressed by 32-bit offsets.
#pragma once
#include "types.cuh"

namespace fxfuse {

// RANK is 2, or 3 for a batched tensor.
template <int RANK> struct alignas(64) TensorMap { u64 opaque[16]; };

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Pins a register at this point of the program: the compiler can move neither its uses up nor its definition down.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x) :: "memory"); }

// A kernel may start before the one ahead of it ends, and waits for it here. Only then does it let the next one start,
// so at most two of ours overlap. Before this call, a kernel that follows one of ours may therefore read what that one
// does not write. It touches no other global memory.
DEVICE void follow_previous_kernel() {
#ifdef HOPPER
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// True in one lane of a whole warp, and always in the same. Behind a test of the lane's number, ptxas would wrap each
// TMA load in a loop over the lanes.
DEVICE bool leads_warp() {
  u32 leads;
  asm volatile("{ .reg .pred leads; elect.sync _|leads, ~0; selp.b32 %0, 1, 0, leads; }" : "=r"(leads));
  return leads;
}

template <int THREADS> DEVICE void barrier_sync(int id) {
  asm volatile("bar.sync %0, %1;" :: "r"(id), "n"(THREADS) : "memory");
}
template <int THREADS> DEVICE void barrier_arrive(int id) {
  asm volatile("bar.arrive %0, %1;" :: "r"(id), "n"(THREADS) : "memory");
}

// Arithmetic on pairs of bf16. A NaN wins the minimum.
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}
DEVICE u32 min_pairs(u32 a, u32 b) {
  asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" :: "l"(pointer)); }

// Copies `bytes` and fills the rest of the 16 with zeros.
DEVICE void copy_async(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(bytes) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void load_matrices(u32* r, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}
DEVICE void load_transposed_matrices(u32* r, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}
DEVICE void store_matrices(u32 address, const u32* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}
DEVICE u32 load_shared(u32 address) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}
DEVICE u32 load_shared_pair(u32 address) {  // of bytes
  u32 word;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}
DEVICE void store_shared_pair(u32 address, u32 word) {
  asm volatile("st.shared.u16 [%0], %1;" :: "r"(address), "r"(word) : "memory");
}

// The 128-byte swizzle: rows are 128 bytes, and the 16-byte units of a row are permuted by its number modulo 8.
DEVICE u32 swizzled(int row, int unit) { return row * 128 + (unit ^ row % 8) * 16; }
// Rows of fewer UNITS take a narrower swizzle, which changes every 128 bytes.
template <int UNITS> DEVICE u32 swizzled(int row, int unit) {
  // The second form holds for 8 units too, but takes ptxas more registers, and a backward epilogue would spill.
  return UNITS == 8 ? swizzled(row, unit) : (row * UNITS + (unit ^ row * UNITS / 8 % UNITS)) * 16;
}

// Sixteen bytes of global memory that CTAs exchange while they run. A reader sees all of a write, or none of it.
DEVICE void store_whole(uint4* to, uint4 x) {
  asm volatile("{ .reg .b128 all; mov.b128 all, {%1, %2}; st.relaxed.gpu.global.b128 [%0], all; }"
               :: "l"(to), "l"(u64(x.y) << 32 | x.x), "l"(u64(x.w) << 32 | x.z) : "memory");
}
DEVICE uint4 load_whole(const uint4* from) {
  u64 low, high;
  asm volatile("{ .reg .b128 all; ld.relaxed.gpu.global.b128 all, [%2]; mov.b128 {%0, %1}, all; }"
               : "=l"(low), "=l"(high) : "l"(from) : "memory");
  return {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}

DEVICE void store_release(u32* to, u32 x) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" :: "l"(to), "r"(x) : "memory");
}
DEVICE u32 load_acquire(const u32* from) {
  u32 x;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(x) : "l"(from) : "memory");
  return x;
}

// Clusters.

DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
DEVICE int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}
// Orders no memory but mbarriers that were published, and so saves a fence that reaches L2.
DEVICE void cluster_meet() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }
DEVICE u32 address_in(int rank, u32 address) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Barriers in shared memory, which count arrivals and bytes.

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void publish_mbarriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
               :: "r"(barrier), "r"(parity) : "memory");
}
DEVICE void mbarrier_wait_for_cluster(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;"
               " @!done bra AGAIN; }" :: "r"(barrier), "r"(parity) : "memory");
}
// Stores a word in a CTA of the cluster, and counts its bytes on that CTA's barrier.
DEVICE void send_to(int rank, u32 address, u32 word, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               :: "r"(address_in(rank, address)), "r"(word), "r"(address_in(rank, barrier)) : "memory");
}
DEVICE void send_four_to(int rank, u32 address, const float* v, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               :: "r"(address_in(rank, address)), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]),
                  "r"(address_in(rank, barrier)) : "memory");
}
DEVICE void mbarrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}
DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}
DEVICE void mbarrier_arrive_in(int rank, u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(address_in(rank, barrier)) : "memory");
}

// TMA. A box that overhangs the tensor is filled with zeros on a load, and clipped on a store. It lies within one
// sample, so that holds at the edges of each.

// Where a box starts. A map of rank 2 serves every sample.
struct Box { int inner, outer, sample; };

template <int RANK> DEVICE void tma_prefetch(const TensorMap<RANK>& map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory");
}

DEVICE void tma_prefetch_box(const TensorMap<2>& map, Box box) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];"
               :: "l"(&map), "r"(box.inner), "r"(box.outer) : "memory");
}
DEVICE void tma_prefetch_box(const TensorMap<3>& map, Box box) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               :: "l"(&map), "r"(box.inner), "r"(box.outer), "r"(box.sample) : "memory");
}

// The box lands at the same offset in each of the cluster's first CTAS members, and counts on each one's barrier.
// `policy` says how soon L2 may evict it.
template <int CTAS> DEVICE void tma_load(u32 to, const TensorMap<2>& map, u32 barrier, Box box, u64 policy) {
  if constexpr (CTAS == 1) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%3, %4}], [%2], %5;"
                 :: "r"(to), "l"(&map), "r"(barrier), "r"(box.inner), "r"(box.outer), "l"(policy) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 ".L2::cache_hint [%0], [%1, {%3, %4}], [%2], %5, %6;"
                 :: "r"(to), "l"(&map), "r"(barrier), "r"(box.inner), "r"(box.outer), "h"(u16((1 << CTAS) - 1)),
                    "l"(policy) : "memory");
  }
}
template <int CTAS> DEVICE void tma_load(u32 to, const TensorMap<3>& map, u32 barrier, Box box, u64 policy) {
  if constexpr (CTAS == 1) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%3, %4, %5}], [%2], %6;"
                 :: "r"(to), "l"(&map), "r"(barrier), "r"(box.inner), "r"(box.outer), "r"(box.sample), "l"(policy)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6, %7;"
                 :: "r"(to), "l"(&map), "r"(barrier), "r"(box.inner), "r"(box.outer), "r"(box.sample),
                    "h"(u16((1 << CTAS) - 1)), "l"(policy) : "memory");
  }
}
DEVICE void fence_before_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void tma_store(const TensorMap<2>& map, u32 from, Box box, u64 policy) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3}], [%1], %4;"
               " cp.async.bulk.commit_group;"
               :: "l"(&map), "r"(from), "r"(box.inner), "r"(box.outer), "l"(policy) : "memory");
}
DEVICE void tma_store(const TensorMap<3>& map, u32 from, Box box, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3, %4}], [%1], %5;"
               " cp.async.bulk.commit_group;"
               :: "l"(&map), "r"(from), "r"(box.inner), "r"(box.outer), "r"(box.sample), "l"(policy) : "memory");
}
DEVICE void skip_tma_store() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until all but the last PENDING stores have read their shared memory.
template <int PENDING> DEVICE void await_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory");
}

template <int COUNT> DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
}
template <int COUNT> DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT));
}

}  // namespace fxfuse
