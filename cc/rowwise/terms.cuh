// Splits activations into the two terms of `terms.h`: inside a matmul kernel, or before it.
#pragma once

#include "device/arrays.cuh"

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

}  // namespace jax_nvfp4
