// A warp's running total over the segments of K.
#pragma once

#include "device/arrays.cuh"
#include "device/mma.cuh"

namespace jax_nvfp4 {

// It is used only where a segment ends, so it usually lives in
// local memory, and leaves the registers to more sums or more warps. Short segments would rather have it in
// registers.
template <int Tiles, int Fragments, bool InRegisters>
class RunningTotal {
 public:
  __device__ __forceinline__ void save(const FragC (&sums)[Tiles][Fragments]) {
#pragma unroll
    for (int i = 0; i < Tiles * Fragments; ++i) at(i) = sums[i / Fragments][i % Fragments];
  }
  __device__ __forceinline__ void add_to(FragC (&sums)[Tiles][Fragments]) {
#pragma unroll
    for (int i = 0; i < Tiles * Fragments; ++i) {
      FragC& own = sums[i / Fragments][i % Fragments];
      own = add(at(i), own);
    }
  }

 private:
  // A block is (32, warps), so the lane's warp along x is zero. The compiler does not know that, and
  // registers cannot be indexed.
  __device__ FragC& at(int i) { return fragments_[InRegisters ? i : i + threadIdx.x / 32]; }

  FragC fragments_[Tiles * Fragments];
};

}  // namespace jax_nvfp4
