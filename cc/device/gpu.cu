#include <algorithm>
#include <map>
#include <mutex>

#include "device/gpu.h"

namespace jax_nvfp4 {
namespace {

// Never launched. The device's properties do not say whether the driver loaded the sm_90a code or the
// portable one, so this kernel's launch bounds differ between them.
constexpr int kSm90aMark = 96;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(kSm90aMark) probe_kernel() {}
#else
__global__ void __launch_bounds__(32) probe_kernel() {}
#endif

// The largest cluster that the device can hold when each CTA takes all of an SM's shared memory.
int largest_cluster(int shared_bytes) {
  check(cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  for (unsigned size = kMaxCluster; size > 1; --size) {
    cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config = {.gridDim = dim3(size),
                                       .blockDim = dim3(32),
                                       .dynamicSmemBytes = size_t(shared_bytes),
                                       .attrs = &cluster,
                                       .numAttrs = 1};
    int resident = 0;
    const cudaError_t status = cudaOccupancyMaxActiveClusters(&resident, probe_kernel, &config);
    if (status == cudaErrorInvalidClusterSize) {
      cudaGetLastError();  // an answer rather than a fault, so clear it
      continue;
    }
    check(status);
    if (resident > 0) return size;
  }
  return 1;
}

Gpu inspect(int device) {
  Gpu gpu;
  cudaFuncAttributes probe;
  check(cudaDeviceGetAttribute(&gpu.sms, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncGetAttributes(&probe, probe_kernel));
  gpu.wgmma = probe.maxThreadsPerBlock == kSm90aMark;
  gpu.dependent_launch = probe.ptxVersion >= 90;
  int has_clusters;
  check(cudaDeviceGetAttribute(&has_clusters, cudaDevAttrClusterLaunch, device));
  gpu.max_cluster = has_clusters && probe.ptxVersion >= 90 ? largest_cluster(gpu.shared_bytes) : 1;
  return gpu;
}

Gpu limited(Gpu gpu, const GpuLimits& limits) {
  gpu.sms = std::min(gpu.sms, limits.sms);
  if (!limits.dependent_launch) {
    gpu.dependent_launch = false;
    gpu.max_cluster = 1;
  }
  gpu.carveout = cudaSharedmemCarveoutDefault;
  if (limits.shared_bytes < gpu.shared_bytes) {
    gpu.carveout =
        100 * limits.shared_bytes / gpu.shared_bytes;  // the driver rounds it up to a size that it has
    gpu.shared_bytes = limits.shared_bytes;
  }
  return gpu;
}

std::mutex mutex;
std::map<int, Gpu> inspected;
std::optional<GpuLimits> current_limits;

}  // namespace

Gpu current_gpu() {
  int device;
  check(cudaGetDevice(&device));
  const std::lock_guard lock(mutex);
  if (!inspected.contains(device)) inspected.emplace(device, inspect(device));
  return current_limits ? limited(inspected.at(device), *current_limits) : inspected.at(device);
}

void limit_gpu(const GpuLimits& limits) {
  const std::lock_guard lock(mutex);
  current_limits = limits;
}

}  // namespace jax_nvfp4
