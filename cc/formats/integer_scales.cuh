// The side data of GGUF's integer formats. A weight is code * scale + offset, and a *group* of 16 or 32
// inputs shares the scale and the offset. `jax_nvfp4/_formats/integers.py` writes these words.
//
// Each kind has:
//
//   kWords                        its side words
//   kCommonWords                  how many of them, at the start, all groups share. The others come in runs
//                                 of four, each word of a run for a quarter of the chunk.
//   kGroupSteps                   the MMA steps of a group
//   scale(side, group, output)    exactly, as a float
//   offset(side, group, output)   the same, if `kHasOffsets`
#pragma once

#include "formats/tile.cuh"

namespace jax_nvfp4 {

// 2^23 plus byte `index` of an output's side data. Floats of that size are 1 apart, so this is a conversion
// in one instruction: the byte becomes the low byte of 2^23's bits.
JAX_NVFP4_INLINE float lifted_byte(const uint32_t* words, int index, int output) {
  return bit_cast<float>(permute(words[index / 2], 0x4B000000, 0x7440 + 2 * output + index % 2));
}

// A float16 scale for each group of 32.
struct Scales {
  static constexpr int kWords = 4;
  static constexpr int kCommonWords = 0;
  static constexpr int kGroupSteps = 2;
  static constexpr bool kHasOffsets = false;

  static JAX_NVFP4_INLINE float scale(const uint32_t* side, int group, int output) {
    return to_float<f16>(side[group], output);
  }
};

// The same, and then a float16 offset for each.
struct ScalesOffsets : Scales {
  static constexpr int kWords = 8;
  static constexpr bool kHasOffsets = true;

  static JAX_NVFP4_INLINE float offset(const uint32_t* side, int group, int output) {
    return to_float<f16>(side[4 + group], output);
  }
};

// A float16 d, and then a byte f for each group of `Inputs`. The scale is d * (f - 128).
template <int Inputs>
struct Factors {
  static constexpr int kWords = 1 + kChunkK / Inputs / 2;
  static constexpr int kCommonWords = 1;
  static constexpr int kGroupSteps = Inputs / 16;
  static constexpr bool kHasOffsets = false;

  static JAX_NVFP4_INLINE float scale(const uint32_t* side, int group, int output) {
    return to_float<f16>(side[0], output) * (lifted_byte(side + 1, group, output) - (0x1p23f + 128));
  }
};

// Float16 d and dmin, and then bytes f and m for each group of 32. The scale is d * f, the offset -dmin * m.
struct FactorsMinima {
  static constexpr int kWords = 6;
  static constexpr int kCommonWords = 2;
  static constexpr int kGroupSteps = 2;
  static constexpr bool kHasOffsets = true;

  // x * byte, as x * (2^23 + byte) - x * 2^23 in one multiply-add. It is exact, and all groups share x *
  // 2^23.
  static JAX_NVFP4_INLINE float times_byte(float x, const uint32_t* side, int index, int output) {
    return fmaf(lifted_byte(side + 2, index, output), x, x * -0x1p23f);
  }
  static JAX_NVFP4_INLINE float scale(const uint32_t* side, int group, int output) {
    return times_byte(to_float<f16>(side[0], output), side, 2 * group, output);
  }
  static JAX_NVFP4_INLINE float offset(const uint32_t* side, int group, int output) {
    return times_byte(-to_float<f16>(side[1], output), side, 2 * group + 1, output);
  }
};

}  // namespace jax_nvfp4
