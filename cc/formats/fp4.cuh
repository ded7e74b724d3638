// NVFP4 and MXFP4: E2M1 codes, decoded without a table.
//
// With its sign at bit 15 and its magnitude at bits 8..6, a code is the bfloat16 of its value times 2^-126,
// the subnormal 0.5 included. A word holds a step's four pairs: one in place, two that a rotation puts in
// place, and one in the bits left over, which a multiplication gathers.
#pragma once

#include "formats/tile.cuh"

namespace jax_nvfp4 {

// Pair `i` of a word, times 2^-126 as bf16, or times 2^-14 as f16, whose magnitude sits three bits higher.
template <class Type>
JAX_NVFP4_INLINE uint32_t e2m1_pair(uint32_t word, int i) {
  const uint32_t spare = word & both(0x001B);
  const uint32_t placed = i == 0 ? word : i == 3 ? spare * 0x888 : rotate_right(word, 3 * i);
  if constexpr (std::is_same_v<Type, bf16>) {
    return placed & both(0x81C0);
  } else {
    const uint32_t higher = i == 0   ? word << 3
                            : i == 1 ? word
                            : i == 2 ? rotate_right(word, 3)
                                     : spare * 0x4440;
    return (placed & both(0x8000)) | (higher & both(0x0E00));
  }
}

// Code times scale is exact in both types, for every finite scale. The packer has moved the scale's sign to
// the codes, and rotated each half of a side word so that its first scale's magnitude is at bits 10..4.
template <class T>
struct Nvfp4 : Policy {
  using Type = T;
  using Tile = jax_nvfp4::Tile<4, 4>;
  static constexpr float kRescale = 0x1p7f;
  static constexpr bool kFusesHeads = true;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
    const uint32_t word = tile.side[step / 2];
    uint32_t scales = (step % 2 ? permute(word, 0, 0x2301) : word) & both(0x07F0);
    if constexpr (std::is_same_v<T, bf16>) {  // from scale * 2^-120 to scale * 2^119
      scales = mul<T>(mul<T>(scales, power_of_two<T>(127)), power_of_two<T>(112));
    } else {  // from scale * 2^-8 to scale * 2^7
      scales = mul<T>(scales << 3, power_of_two<T>(15));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[0][i] = mul<T>(e2m1_pair<T>(tile.codes[step], i), broadcast<T>(scales, i % 2));
  }
};

// The scales span all of bfloat16's range, so the codes are lifted by themselves.
struct Mxfp4 : Policy {
  using Tile = jax_nvfp4::Tile<4, 2>;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
    const uint32_t word = tile.side[step / 4];
    const uint32_t exponents = (step / 2 % 2 ? word >> 1 : word << 7) & both(0x7F80);
    const uint32_t scales = max_bf16(exponents, both(0x0040));  // an exponent of 0 is the subnormal 2^-127
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = mul<bf16>(e2m1_pair<bf16>(tile.codes[step], i), power_of_two<bf16>(126));
      a[0][i] = mul<bf16>(codes, broadcast<bf16>(scales, i % 2));
    }
  }
};

}  // namespace jax_nvfp4
