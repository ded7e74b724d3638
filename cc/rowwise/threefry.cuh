// Threefry-2x32 with 20 rounds, the counter-based generator that JAX uses too.
#pragma once

#include <cstdint>

namespace jax_nvfp4 {

__device__ __forceinline__ uint2 threefry(uint2 key, uint2 counter) {
  constexpr int kRotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t keys[3] = {key.x, key.y, key.x ^ key.y ^ 0x1BD11BDA};
  uint32_t x = counter.x + keys[0], y = counter.y + keys[1];
#pragma unroll
  for (int round = 0; round < 20; ++round) {
    const int rotation = kRotations[round % 8];
    x += y;
    y = (y << rotation | y >> (32 - rotation)) ^ x;
    if (round % 4 == 3) {
      const int injection = round / 4 + 1;
      x += keys[injection % 3];
      y += keys[(injection + 1) % 3] + injection;
    }
  }
  return {x, y};
}

}  // namespace jax_nvfp4
