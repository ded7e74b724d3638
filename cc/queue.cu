#include "queue.h"

namespace jax_nvfp4 {
namespace {

// Never launched. Its bounds tell the host whether the driver loaded the sm_90a code, which the device
// cannot.
constexpr int kSm90aMark = 96;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(kSm90aMark) marker_kernel() {}
#else
__global__ void __launch_bounds__(32) marker_kernel() {}
#endif

}  // namespace

Gpu current_gpu() {
  int device;
  Gpu gpu;
  cudaFuncAttributes marker;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&gpu.sms, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncGetAttributes(&marker, marker_kernel));
  gpu.wgmma = marker.maxThreadsPerBlock == kSm90aMark;
  gpu.dependent_launch = marker.ptxVersion >= 90;  // older code has no instruction with which to wait
  return gpu;
}

void Queue::submit() {
  for (size_t i = 0; i < launches_.size(); ++i) launches_[i](i + 1 < launches_.size());
  launches_.clear();
}

void Queue::launch(const void* kernel, const Launch& shape, bool early,
                   std::initializer_list<const void*> arguments) const {
  if (shape.shared_bytes > 0) {  // always the same limit, since other threads launch the same kernels
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.shared_bytes));
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {shape.grid, shape.block, size_t(shape.shared_bytes), stream_, attributes, 0};
  if (early) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {shape.cluster, 1, 1};
  }
  check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments.begin())));
}

}  // namespace jax_nvfp4
