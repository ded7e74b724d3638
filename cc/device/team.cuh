// A *team* is the threads that share one work item, such as a row's norm. A function that takes one serves
// both a kernel of its own, where the team is the CTA, and the resident kernel, where it is some warps of
// one.
#pragma once

#include "device/arrays.cuh"
#include "device/pdl.cuh"

namespace jax_nvfp4 {

// Reads operands that are complete.
struct PlainReader {
  __device__ uint4 four(Floats array, int64_t first) const { return fetch_four(array, first); }
  __device__ uint32_t one(Floats array, uint32_t index) const { return fetch_one(array, index); }
  template <class Floats32>
  __device__ Floats32 at(const Floats32* address) const {
    return *address;
  }
};

// For a block of one dimension.
struct WholeCta {
  __device__ int thread() const { return threadIdx.x; }
  __device__ int threads() const { return blockDim.x; }

  // Until the awaited operands may be read, and the results written.
  __device__ void wait_for_operands() const { wait_for_previous_kernel(); }

  // A quicker way to the first operands. Whole warps call it, and `read(reader)` loads them through a reader.
  // A team may call that early and again, until they have come. Other operands still need the wait.
  template <class Read>
  __device__ __forceinline__ void read_operands(Read read) const {
    wait_for_previous_kernel();
    read(PlainReader{});
  }

  __device__ void sync() const { __syncthreads(); }
  // It also syncs.
  __device__ bool any(bool own) const { return __syncthreads_or(own); }
};

}  // namespace jax_nvfp4
