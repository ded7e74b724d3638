// The launches of one custom call.
//
// Each kernel after the first may start before the one before it ends. So every kernel calls
// `wait_for_previous_kernel` before it writes anything, or reads activations, a residual or a cache. Its
// other operands were complete before the first launch, and it may fetch them at once.
#pragma once

#include <cuda_runtime_api.h>

#include <initializer_list>
#include <stdexcept>

#include "gpu.h"

namespace jax_nvfp4 {

struct CudaError : std::runtime_error {
  const cudaError_t code;
  explicit CudaError(cudaError_t code) : std::runtime_error(cudaGetErrorString(code)), code(code) {}
};

inline void check(cudaError_t code) {
  if (code != cudaSuccess) throw CudaError(code);
}

// The current device, and what the code loaded for it can do.
Gpu current_gpu();

struct Launch {
  dim3 grid, block;
  int shared_bytes = 0;
  unsigned cluster = 1;
};

class Queue {
 public:
  Queue(cudaStream_t stream, const Gpu& gpu) : gpu(gpu), stream_(stream) {}

  // Whether the next kernel may start early.
  bool overlaps() const { return used_ && gpu.dependent_launch; }

  void launch(const void* kernel, const Launch& shape, std::initializer_list<const void*> arguments);

  template <class... Arguments>
  void launch(void (*kernel)(Arguments...), const Launch& shape, const Arguments&... arguments) {
    launch(reinterpret_cast<const void*>(kernel), shape, {&arguments...});
  }

  const Gpu gpu;

 private:
  const cudaStream_t stream_;
  bool used_ = false;
};

}  // namespace jax_nvfp4
