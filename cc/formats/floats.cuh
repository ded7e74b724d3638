// The formats whose codes are whole floats. All decode exactly.
#pragma once

#include "formats/tile.cuh"

namespace jax_nvfp4 {

// One step of E4M3 codes, as bfloat16.
//
// Put an E4M3's sign at bit 15, and its seven other bits at 10..4. That is a bfloat16 with the same exponent
// field and mantissa, subnormals included. The biases are 7 and 127, so it is too small by 2^120.
//
// A step takes two words. Each has one register's codes in bytes 0 and 2, and the next one's in bytes 1
// and 3.
JAX_NVFP4_INLINE void decode_e4m3(const uint32_t* codes, int step, uint32_t (&a)[4]) {
#pragma unroll
  for (int reg = 0; reg < 4; ++reg) {
    const uint32_t word = codes[2 * step + reg / 2];
    const bool in_high_bytes = reg % 2;
    const uint32_t signs = in_high_bytes ? word : word << 8;
    const uint32_t magnitudes = in_high_bytes ? word >> 4 : word << 4;
    a[reg] = mul<bf16>((signs & both(0x8000)) | (magnitudes & both(0x07F0)), power_of_two<bf16>(120));
  }
}

// FP8 with a scale per matrix or per output, which the epilogue applies.
struct Fp8 : Policy {
  using Tile = jax_nvfp4::Tile<8, 0>;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
    decode_e4m3(tile.codes, step, a[0]);
  }
};

// FP8 with a float32 scale per output and chunk. A code times such a scale has 28 bits, so the scale
// multiplies the sums. The first side word holds the scales' low halves, and the second their high halves.
struct Fp8Block : Policy {
  using Tile = jax_nvfp4::Tile<8, 2>;
  static constexpr int kScaleSteps = kSteps;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
    decode_e4m3(tile.codes, step, a[0]);
  }

  static JAX_NVFP4_INLINE void factors(const Tile& tile, int /*step*/, float2 (&f)[kWeightTerms]) {
    f[0].x = bit_cast<float>(permute(tile.side[0], tile.side[1], 0x5410));
    f[0].y = bit_cast<float>(permute(tile.side[0], tile.side[1], 0x7632));
  }
};

// Weights of the activations' own type. The packed words are the MMA's registers.
template <class T>
struct Plain : Policy {
  using Type = T;
  using Tile = jax_nvfp4::Tile<16, 0>;
  static constexpr bool kFusesHeads = true;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) a[0][reg] = tile.codes[4 * step + reg];
  }
};

// Float16 weights for activations that need bfloat16's range. Their 11 bits take two terms of 8.
struct F16AsBf16 : Policy {
  using Tile = jax_nvfp4::Tile<16, 0>;
  static constexpr int kWeightTerms = 2;
  static constexpr bool kFusesHeads = true;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const uint32_t pair = tile.codes[4 * step + reg];
      const Terms terms = split_to_bf16(to_float<f16>(pair, 0), to_float<f16>(pair, 1));
      a[0][reg] = terms.high;
      a[1][reg] = terms.low;
    }
  }
};

}  // namespace jax_nvfp4
