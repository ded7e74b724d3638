// The formats whose codes are whole floats. All decode exactly.
#pragma once

#include "formats/tile.cuh"

namespace jax_nvfp4 {

// With its sign at bit 15 and its magnitude at bits 10..4, an E4M3 is the bfloat16 of its value times 2^-120.
struct Fp8 : Policy {
  using Tile = jax_nvfp4::Tile<8, 0>;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = tile.codes[2 * step + i / 2];
      const uint32_t signs = i % 2 ? word : word << 8, magnitudes = i % 2 ? word >> 4 : word << 4;
      a[0][i] = mul<bf16>((signs & both(0x8000)) | (magnitudes & both(0x07F0)), power_of_two<bf16>(120));
    }
  }
};

// Weights of the activations' own type.
template <class T>
struct Plain : Policy {
  using Type = T;
  using Tile = jax_nvfp4::Tile<16, 0>;
  static constexpr bool kFusesHeads = true;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[0][i] = tile.codes[4 * step + i];
  }
};

// Float16 weights for activations that need bfloat16's range: their 11 bits take two terms.
struct F16AsBf16 : Policy {
  using Tile = jax_nvfp4::Tile<16, 0>;
  static constexpr int kWeightTerms = 2;
  static constexpr bool kFusesHeads = true;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = tile.codes[4 * step + i];
      const Terms terms = split_to_bf16(to_float<f16>(pair, 0), to_float<f16>(pair, 1));
      a[0][i] = terms.high, a[1][i] = terms.low;
    }
  }
};

}  // namespace jax_nvfp4
