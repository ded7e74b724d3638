// Splits activations into the two terms of `terms.h`: inside a matmul kernel, or before it.
#pragma once

#include "device/arrays.cuh"
#include "rowwise/terms.h"

namespace jax_nvfp4 {

__device__ __forceinline__ void split_four(float4 values, uint2* high, uint2* low) {
  const Terms first = split_to_bf16(values.x, values.y), second = split_to_bf16(values.z, values.w);
  // An infinity less itself is NaN, which must not spoil the infinity.
  const auto nan_to_zero = [](uint32_t pair) {
    return pair & __heq2_mask(bit_cast<Pair<bf16>>(pair), bit_cast<Pair<bf16>>(pair));
  };
  *high = {first.high, second.high};
  *low = {nan_to_zero(first.low), nan_to_zero(second.low)};
}

// Four features of a row, in global memory.
__device__ __forceinline__ void split_features(const SplitTermsParams& p, int row_index, int feature) {
  if (feature >= p.k) return;
  const int64_t row = int64_t{row_index} * p.k;
  bf16* const high = static_cast<bf16*>(p.out) + 2 * row + feature;
  split_four(widen_four(fetch_four(p.x, row + feature), p.x.dtype), reinterpret_cast<uint2*>(high),
             reinterpret_cast<uint2*>(high + p.k));
}

}  // namespace jax_nvfp4
