// Included ahead of an exported file's CUDA source. It prints each launch as JSON, and makes none.
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <initializer_list>

inline int shared_limit = 0;

inline CUresult encode(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data, const cuuint64_t* shape,
                       const cuuint64_t* pitch, const cuuint32_t* box, const cuuint32_t* steps,
                       CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                       CUtensorMapFloatOOBfill fill) {
  cuuint64_t words[16] = {type | rank << 8, cuuint64_t(data)};
  words[2] = interleave | swizzle << 8 | promotion << 16 | fill << 24;
  cuuint64_t* next = std::copy_n(pitch, rank - 1, std::copy_n(shape, rank, words + 3));
  std::copy_n(steps, rank, std::copy_n(box, rank, next));
  memcpy(map, words, sizeof words);
  return CUDA_SUCCESS;
}

inline cudaError_t record(const cudaLaunchConfig_t* c, void** arguments, std::initializer_list<size_t> sizes) {
  unsigned cluster = 1, overlapped = 0;
  for (const cudaLaunchAttribute* a = c->attrs; a < c->attrs + c->numAttrs; ++a) {
    if (a->id == cudaLaunchAttributeClusterDimension) cluster = a->val.clusterDim.x * a->val.clusterDim.y * a->val.clusterDim.z;
    if (a->id == cudaLaunchAttributeProgrammaticStreamSerialization) overlapped = a->val.programmaticStreamSerializationAllowed;
  }
  printf("[%u, %u, %zu, %d, %u, %u, %zu", c->gridDim.x, c->blockDim.x, c->dynamicSmemBytes, shared_limit, cluster,
         overlapped, size_t(c->stream));
  for (size_t size : sizes) {
    const auto* bytes = static_cast<const unsigned char*>(*arguments++);
    printf(", \"");
    for (size_t i = 0; i < size; ++i) printf("%02x", bytes[i]);
    printf("\"");
  }
  puts("]"), fflush(stdout), shared_limit = 0;
  return cudaSuccess;
}

#define cudaSetDevice(device) (device == 0 ? cudaSuccess : cudaErrorInvalidDevice)
#define cudaFuncSetAttribute(function, attribute, bytes) (shared_limit = bytes, cudaSuccess)
#define cudaGetDriverEntryPointByVersion(name, found, ...) (*(found) = reinterpret_cast<void*>(::encode), cudaSuccess)
#define cudaOccupancyMaxActiveClusters(clusters, function, config) (*(clusters) = 15, cudaSuccess)
#define cudaLaunchKernelExC(config, function, arguments) record(config, arguments, {sizeof(Parameters)...})
