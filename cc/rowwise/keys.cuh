// Keys are unsigned integers in the order of their logits. No logit has the key 0, and every key is less
// than the largest integer.
#pragma once

#include "device/pairs.cuh"

namespace jax_nvfp4 {

constexpr uint32_t kKeySign = 0x80000000, kNanKey = 0xFFFFFFFE;

__device__ __forceinline__ uint32_t key_of(float logit) {
  const uint32_t bits = bit_cast<uint32_t>(__fadd_rn(logit, 0));  // which makes -0 into +0
  if (isnan(logit)) return kNanKey;
  return bits & kKeySign ? ~bits : bits | kKeySign;
}

__device__ __forceinline__ float logit_of(uint32_t key) {
  return bit_cast<float>(key & kKeySign ? key ^ kKeySign : ~key);
}

}  // namespace jax_nvfp4
