// Float32 and float16 activations as two bfloat16 terms, whose sum keeps 17 bits of the one and all of the
// other.
#pragma once

#include "formats/pairs.cuh"
#include "matmul/params.h"

namespace jax_nvfp4 {

// Four adjacent activations. It does not wait for them.
__device__ __forceinline__ uint4 load_four(const void* x, Source source, int64_t first) {
  if (source == Source::kF32) return static_cast<const uint4*>(x)[first / 4];
  const uint2 halves = static_cast<const uint2*>(x)[first / 4];
  return {halves.x, halves.y, 0, 0};
}

__device__ __forceinline__ void split_four(uint4 words, Source source, uint2* high, uint2* low) {
  float4 values = bit_cast<float4>(words);
  if (source == Source::kF16) {
    values = {to_float<f16>(words.x, 0), to_float<f16>(words.x, 1), to_float<f16>(words.y, 0),
              to_float<f16>(words.y, 1)};
  }
  const Terms first = split_to_bf16(values.x, values.y), second = split_to_bf16(values.z, values.w);
  // An infinity less itself is NaN, which must not spoil the infinity.
  const auto nan_to_zero = [](uint32_t pair) {
    return pair & __heq2_mask(bit_cast<Pair<bf16>>(pair), bit_cast<Pair<bf16>>(pair));
  };
  *high = {first.high, second.high};
  *low = {nan_to_zero(first.low), nan_to_zero(second.low)};
}

}  // namespace jax_nvfp4
