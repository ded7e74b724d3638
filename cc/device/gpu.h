// What launch plans know of a GPU, and how CUDA's errors travel.
#pragma once

#include <cuda_runtime_api.h>

#include <compare>
#include <optional>
#include <stdexcept>

namespace jax_nvfp4 {

constexpr int kMaxCluster = 8;  // the largest cluster that needs no opt-in

struct Gpu {
  int sms;
  int shared_bytes;       // the most that one CTA may have
  bool wgmma;             // whether the code that runs on it is sm_90a's
  bool dependent_launch;  // whether that code has the instructions of PDL
  int max_cluster;        // CTAs, each with a whole SM. A MIG slice may take fewer than `kMaxCluster`.
  std::optional<int>
      carveout;  // under `limit_gpu`: the percentage of an SM's shared memory that kernels ask for

  auto operator<=>(const Gpu&) const = default;
};

// The current device, and what the code loaded for it can do.
Gpu current_gpu();

struct GpuLimits {
  int sms, shared_bytes;
  bool dependent_launch;  // a GPU without it has no clusters either
};

// Makes `current_gpu` report no more than this, so that tests and benchmarks can run a smaller GPU's plans.
// An SM then keeps to that much shared memory too, but CTAs still spread over all the SMs that there are. It
// affects only calls that are not yet in a CUDA graph.
void limit_gpu(const GpuLimits& limits);

struct CudaError : std::runtime_error {
  const cudaError_t code;
  explicit CudaError(cudaError_t code) : std::runtime_error(cudaGetErrorString(code)), code(code) {}
};

inline void check(cudaError_t code) {
  if (code != cudaSuccess) throw CudaError(code);
}

}  // namespace jax_nvfp4
