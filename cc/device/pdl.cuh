// A kernel's side of programmatic dependent launch. `queue.h` has the rules, and their reasons.
#pragma once

#include "device/queue.h"

namespace jax_nvfp4 {

// Returns once the kernel before has ended and its writes are visible. In an ordinary launch that is at once.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void trigger_next_kernel(Pdl pdl) {
#if __CUDA_ARCH__ >= 900
  if (pdl.triggers_next) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void flush_writes(Pdl pdl) {
  if (pdl.flushes) asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

}  // namespace jax_nvfp4
