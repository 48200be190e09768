// Launches a Plan's kernels through the CUDA runtime, which also finds the one driver function that is needed.
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

namespace host {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or PyTorch's next launch would report it again
  throw std::runtime_error(std::string(what) + " failed: " + cudaGetErrorString(status));
}

// Axes are listed innermost first: columns, rows and, at rank 3, samples.
template <int RANK>
CUtensorMap tensor_map(CUtensorMapDataType type, void* data, const cuuint64_t (&shape)[RANK],
                       const cuuint64_t (&pitches)[RANK - 1], const cuuint32_t (&box)[RANK], CUtensorMapSwizzle swizzle,
                       CUtensorMapL2promotion promotion) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr),
          "looking up cuTensorMapEncodeTiled");
    if (!function) throw std::runtime_error("the CUDA driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint32_t steps[] = {1, 1, 1};
  alignas(64) CUtensorMap map;
  const CUresult status =
      encode(&map, type, RANK, data, shape, pitches, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled failed: " + std::to_string(status));
  return map;
}

struct Shape {
  unsigned ctas, threads, shared_bytes, cluster;
  bool overlapped;  // the kernel waits for the one before it by itself, so its start-up can overlap that one's end
  unsigned crew;    // if not 0, any multiple of so many CTAs can do the work, and no more should start than run at once
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const char* name, Shape shape, cudaStream_t stream,
            Arguments&... arguments) {
  static_assert(((sizeof(Parameters) == sizeof(Arguments)) && ...), "an argument is not the size of its parameter");
  const void* function = reinterpret_cast<const void*>(kernel);
  if (shape.shared_bytes) {
    check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes), name);
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {dim3(shape.ctas), dim3(shape.threads), shape.shared_bytes, stream, attributes, 0};
  if (shape.overlapped) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1 || shape.crew) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {shape.cluster, 1, 1};
  }
  if (shape.crew) {
    // Each launch has argument types of its own, and so its own copy of this variable.
    static const unsigned resident = [&] {
      int clusters = 0;
      check(cudaOccupancyMaxActiveClusters(&clusters, function, &config), name);
      return clusters;
    }();
    config.gridDim.x = std::min(shape.ctas, resident * shape.cluster / shape.crew * shape.crew);
  }
  void* pointers[] = {&arguments...};
  check(cudaLaunchKernelExC(&config, function, pointers), name);
}

using Plan = void(char* const* buffers, cudaStream_t stream);
Plan* plan(int number);

}  // namespace host

void fxfuse_run(int number, int device, void* stream, char* const* buffers) {
  host::check(cudaSetDevice(device), "cudaSetDevice");  // a new thread has no context until then
  host::plan(number)(buffers, static_cast<cudaStream_t>(stream));
}
