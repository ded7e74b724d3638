// Where a block of packed weights lies.
#pragma once

#include "geometry.h"
#include "matmul/params.h"

namespace jax_nvfp4 {

// The first chunk of a block of 64 outputs. Its other chunks follow. `weight` is the index in a stack.
template <int BlockBytes>
__device__ __forceinline__ const uint8_t* block_address(const MatmulParams& p, const NoHeads&, int weight,
                                                        uint32_t block, int chunks) {
  block += weight * ceil_div(uint32_t(p.n), kBlockN);
  return p.w.packed + uint64_t{block * chunks} * BlockBytes;
}

// Q, K and V may be three weights.
template <int BlockBytes>
__device__ __forceinline__ const uint8_t* block_address(const MatmulParams&, const Heads& heads,
                                                        int /*weight*/, uint32_t block, int chunks) {
  const int projection = heads.projection_of(block * kBlockN);
  block -= heads.first_output[projection] / kBlockN;
  return heads.w[projection].packed + uint64_t{block * chunks} * BlockBytes;
}

}  // namespace jax_nvfp4
