// The launches of one custom call.
//
// Each kernel after the first may start before the one before it ends. So every kernel calls
// `wait_for_previous_kernel` before it writes anything, or reads activations, a residual or a cache. Its
// other operands were complete before the first launch, and it may fetch them at once.
//
// The last kernel must not let its successor start early. XLA's kernels would take the offer, and although
// they wait too, ptxas may move their read-only loads above that wait. So every kernel's first parameter is
// `bool followed`: whether another of ours comes after it.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <vector>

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
  bool overlaps() const { return !launches_.empty() && gpu.dependent_launch; }

  // `arguments` are those after `followed`, and are copied.
  template <class... Arguments>
  void add(const void* kernel, const Launch& shape, const Arguments&... arguments) {
    launches_.push_back(
        [=, early = overlaps()](bool followed) { launch(kernel, shape, early, {&followed, &arguments...}); });
  }

  template <class... Arguments>
  void add(void (*kernel)(bool, Arguments...), const Launch& shape, const Arguments&... arguments) {
    add(reinterpret_cast<const void*>(kernel), shape, arguments...);
  }

  // Launches all that were added. Only now is it known which is the last, since a step may have no kernel.
  void submit();

  const Gpu gpu;

 private:
  void launch(const void* kernel, const Launch& shape, bool early,
              std::initializer_list<const void*> arguments) const;

  const cudaStream_t stream_;
  std::vector<std::function<void(bool)>> launches_;
};

}  // namespace jax_nvfp4
