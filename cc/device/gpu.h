// What launch plans know of a GPU, and how CUDA's errors travel.
#pragma once

#include <cuda_runtime_api.h>

#include <compare>
#include <stdexcept>

namespace jax_nvfp4 {

constexpr int kMaxCluster = 8;  // the largest cluster that needs no opt-in

struct Gpu {
  int sms;
  int shared_bytes;       // the most that one CTA may have
  bool wgmma;             // whether the code that runs on it is sm_90a's
  bool dependent_launch;  // whether that code has the instructions of PDL
  int max_cluster;        // CTAs, each with a whole SM. A MIG slice may take fewer than `kMaxCluster`.

  auto operator<=>(const Gpu&) const = default;
};

// The current device, and what the code loaded for it can do.
Gpu current_gpu();

struct CudaError : std::runtime_error {
  const cudaError_t code;
  explicit CudaError(cudaError_t code) : std::runtime_error(cudaGetErrorString(code)), code(code) {}
};

inline void check(cudaError_t code) {
  if (code != cudaSuccess) throw CudaError(code);
}

}  // namespace jax_nvfp4
