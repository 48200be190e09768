// Hopper's warpgroup matrix instruction: D[64, WIDTH] += A[64, 32 bytes] * B[WIDTH, 32 bytes]ᵀ.
#pragma once
#include "geometry.cuh"
#include "ptx.cuh"

namespace fxfuse {

// An operand in shared memory, with the 128-byte swizzle. Runs of 8 rows are 1024 bytes apart. A K-major row holds
// one position's depth; otherwise it holds 64 positions at one depth, and the next 64 are 8192 bytes on.
template <bool K_MAJOR> struct Descriptor {
  u32 low;

  DEVICE explicit Descriptor(u32 address) : low((address & 0x3ffff) >> 4 | (K_MAJOR ? 1 : 8192 >> 4) << 16) {}
  // The operand of the `step`th instruction, `offset` bytes into the tile.
  DEVICE u64 at(int step, int offset = 0) const {
    return u64(1024 >> 4 | 1 << 30) << 32 | (low + ((offset + step * (K_MAJOR ? 32 : 2048)) >> 4));
  }
};

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Inline PTX names every register, so the lists are built by the preprocessor.
#define REGISTERS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define REGISTERS_16 REGISTERS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define REGISTERS_24 REGISTERS_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define REGISTERS_32 REGISTERS_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define REGISTERS_40 REGISTERS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define REGISTERS_48 REGISTERS_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define REGISTERS_56 REGISTERS_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define REGISTERS_64 REGISTERS_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define REGISTERS_72 REGISTERS_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define REGISTERS_80 REGISTERS_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define REGISTERS_88 REGISTERS_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define REGISTERS_96 REGISTERS_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define REGISTERS_104 REGISTERS_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define REGISTERS_112 REGISTERS_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define REGISTERS_120 REGISTERS_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define REGISTERS_128 REGISTERS_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define BIND_8(AS, i) AS(d[i]), AS(d[i + 1]), AS(d[i + 2]), AS(d[i + 3]), \
                      AS(d[i + 4]), AS(d[i + 5]), AS(d[i + 6]), AS(d[i + 7])
#define BIND_16(AS, i) BIND_8(AS, i), BIND_8(AS, i + 8)
#define BIND_32(AS, i) BIND_16(AS, i), BIND_16(AS, i + 16)
#define BIND_64(AS, i) BIND_32(AS, i), BIND_32(AS, i + 32)
#define BIND_96(AS, i) BIND_64(AS, i), BIND_32(AS, i + 64)
#define BIND_128(AS, i) BIND_64(AS, i), BIND_64(AS, i + 64)

#define FXFUSE_ISSUE_AS(AS, WIDTH, COUNT, KIND, KEEP, OPERANDS, LAST, ...)                                    \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " KEEP ", 0; wgmma.mma_async.sync.aligned.m64n" #WIDTH   \
               KIND " {" REGISTERS_##COUNT "}, " OPERANDS ", keep" LAST "; }"                                 \
               : BIND_##COUNT(AS, 0) : "r"(int(keep)), "l"(b), __VA_ARGS__)
#define FXFUSE_ISSUE(WIDTH, COUNT, KIND, KEEP, OPERANDS, TRANSPOSES, ...) \
  FXFUSE_ISSUE_AS("+f", WIDTH, COUNT, KIND, KEEP, OPERANDS, ", 1, 1" TRANSPOSES, __VA_ARGS__)

// `keep` is whether to add to D or overwrite it. A comes from shared memory, or from four registers of each thread.
#define FXFUSE_WGMMA(WIDTH, COUNT, KEEP, B, A0, A1, A2, A3)                                                   \
  template <class T, bool, bool> DEVICE void wgmma(u32 (&d)[COUNT], u64 a, u64 b, bool keep) {                \
    FXFUSE_ISSUE_AS("+r", WIDTH, COUNT, "k32.s32.s8.s8", KEEP, A0 ", " B, "", "l"(a));                        \
  }                                                                                                           \
  template <class T, bool A_K_MAJOR = true, bool B_K_MAJOR = true>                                            \
  DEVICE void wgmma(float (&d)[COUNT], u64 a, u64 b, bool keep) {                                             \
    if constexpr (same<T, tf32>) FXFUSE_ISSUE(WIDTH, COUNT, "k8.f32.tf32.tf32", KEEP, A0 ", " B, "", "l"(a)); \
    else if constexpr (same<T, Bytes<e4m3, e4m3>>)                                                            \
      FXFUSE_ISSUE(WIDTH, COUNT, "k32.f32.e4m3.e4m3", KEEP, A0 ", " B, "", "l"(a));                           \
    else if constexpr (same<T, Bytes<e4m3, e5m2>>)                                                            \
      FXFUSE_ISSUE(WIDTH, COUNT, "k32.f32.e4m3.e5m2", KEEP, A0 ", " B, "", "l"(a));                           \
    else if constexpr (same<T, Bytes<e5m2, e4m3>>)                                                            \
      FXFUSE_ISSUE(WIDTH, COUNT, "k32.f32.e5m2.e4m3", KEEP, A0 ", " B, "", "l"(a));                           \
    else if constexpr (same<T, bf16>)                                                                         \
      FXFUSE_ISSUE(WIDTH, COUNT, "k16.f32.bf16.bf16", KEEP, A0 ", " B, ", " A1 ", " A2,                       \
                   "l"(a), "n"(int(!A_K_MAJOR)), "n"(int(!B_K_MAJOR)));                                       \
    else                                                                                                      \
      FXFUSE_ISSUE(WIDTH, COUNT, "k16.f32.f16.f16", KEEP, A0 ", " B, ", " A1 ", " A2,                         \
                   "l"(a), "n"(int(!A_K_MAJOR)), "n"(int(!B_K_MAJOR)));                                       \
  }                                                                                                           \
  template <class T> DEVICE void wgmma(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool keep) {              \
    if constexpr (same<T, tf32>)                                                                              \
      FXFUSE_ISSUE(WIDTH, COUNT, "k8.f32.tf32.tf32", KEEP, "{" A0 ", " A1 ", " A2 ", " A3 "}, " B, "",        \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                               \
    else if constexpr (same<T, bf16>)                                                                         \
      FXFUSE_ISSUE(WIDTH, COUNT, "k16.f32.bf16.bf16", KEEP, "{" A0 ", " A1 ", " A2 ", " A3 "}, " B, ", 0",    \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                               \
    else                                                                                                      \
      FXFUSE_ISSUE(WIDTH, COUNT, "k16.f32.f16.f16", KEEP, "{" A0 ", " A1 ", " A2 ", " A3 "}, " B, ", 0",      \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                               \
  }

FXFUSE_WGMMA(16, 8, "%8", "%9", "%10", "%11", "%12", "%13")
FXFUSE_WGMMA(32, 16, "%16", "%17", "%18", "%19", "%20", "%21")
FXFUSE_WGMMA(64, 32, "%32", "%33", "%34", "%35", "%36", "%37")
FXFUSE_WGMMA(128, 64, "%64", "%65", "%66", "%67", "%68", "%69")
FXFUSE_WGMMA(192, 96, "%96", "%97", "%98", "%99", "%100", "%101")
FXFUSE_WGMMA(256, 128, "%128", "%129", "%130", "%131", "%132", "%133")

}  // namespace fxfuse
