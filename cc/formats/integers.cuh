// GGUF's integer formats: a weight is code * step + offset. `jax_nvfp4/_formats/integers.py` lists the side
// data.
//
// A bfloat16 whose high byte is zero is its low byte times 2^-133, so a code is converted by masking it. One
// exact multiply-add then centres it on zero, without which rounding the step would cost twice the error.
#pragma once

#include "formats/tile.cuh"

namespace jax_nvfp4 {

// Field `index` of the two bit streams in `words`, less 2^(Bits - 1), times 2^-6.
template <int Bits>
JAX_NVFP4_INLINE uint32_t centred_field(const uint32_t* words, int index) {
  constexpr uint32_t kMask = (1 << Bits) - 1;
  const int word = index * Bits / 16, start = index * Bits % 16;
  int at = 0;  // the field's place in the low byte
  uint32_t field;
  if (start + Bits > 16) {
    const int here = 16 - start;
    field = (words[word] >> start & both(kMask >> (Bits - here))) |
            (words[word + 1] << here & both(kMask >> here << here));
  } else if (Bits == 8) {
    field = permute(words[word], 0, start ? 0x4341 : 0x4240);
  } else {
    if (start % 8 + Bits <= 8) at = start % 8;  // saves a shift, or shares it with a neighbour
    field = words[word] >> (start - at) & both(kMask << at);
  }
  return fma_bf16(field, power_of_two<bf16>(127 - at), both(0x8000) | power_of_two<bf16>(Bits - 7));
}

// Kinds of codes: `pair` gives a register's two codes, centred, times 2^-6.

template <int Bits>
struct Linear {
  static constexpr int kBits = Bits;
  static JAX_NVFP4_INLINE uint32_t pair(const uint32_t* words, int index) {
    return centred_field<Bits>(words, index);
  }
};

// IQ4's sixteen levels, looked up four at a time as bytes, biased by 128. Eight are negative and eight
// positive, and a table of magnitudes gives zero for a code of the other eight. Each half of a word holds two
// whole pairs.
struct Nonlinear {
  static constexpr int kBits = 4;

  static JAX_NVFP4_INLINE uint32_t pair(const uint32_t* words, int index) {
    const uint32_t codes = words[index / 4] >> index / 2 % 2 * 16;
    const uint32_t negative = permute(0x4153687F, 0x0A162331, codes);
    const uint32_t positive = permute(0x26190D01, 0x71594535, codes ^ 0x8888);
    const uint32_t levels = 0x80808080 + positive - negative;
    return centred_field<8>(&levels, index % 2);
  }
};

// Kinds of side data: the exact step and offset of one of a lane's two outputs, at an MMA step.

// Byte `index` of one half's stream, less `bias`, by way of the float 2^23 + byte.
JAX_NVFP4_INLINE float side_byte(const uint32_t* side, int index, int half, int bias = 0) {
  return bit_cast<float>(permute(side[index / 2], 0x4B000000, 0x7440 + 2 * half + index % 2)) -
         (0x1p23f + bias);
}

struct Steps {
  static constexpr int kWords = 4, kScaleSteps = 2;
  static constexpr bool kOffsets = false;
  static JAX_NVFP4_INLINE float step(const uint32_t* side, int at, int half) {
    return to_float<f16>(side[at / 2], half);
  }
};

struct StepsOffsets : Steps {
  static constexpr int kWords = 8;
  static constexpr bool kOffsets = true;
  static JAX_NVFP4_INLINE float offset(const uint32_t* side, int at, int half) {
    return to_float<f16>(side[4 + at / 2], half);
  }
};

template <int Group>
struct Factors {
  static constexpr int kWords = 1 + kChunkK / Group / 2, kScaleSteps = Group / 16;
  static constexpr bool kOffsets = false;
  static JAX_NVFP4_INLINE float step(const uint32_t* side, int at, int half) {
    return to_float<f16>(side[0], half) * side_byte(side + 1, at * 16 / Group, half, 128);
  }
};

struct FactorsMinima {
  static constexpr int kWords = 6, kScaleSteps = 2;
  static constexpr bool kOffsets = true;

  // scale * byte in one multiply-add: both products with 2^23 are exact, and so is their difference.
  static JAX_NVFP4_INLINE float times_byte(float scale, const uint32_t* side, int index, int half) {
    return fmaf(side_byte(side + 2, index, half, -0x800000), scale, scale * -0x1p23f);
  }
  static JAX_NVFP4_INLINE float step(const uint32_t* side, int at, int half) {
    return times_byte(to_float<f16>(side[0], half), side, at / 2 * 2, half);
  }
  static JAX_NVFP4_INLINE float offset(const uint32_t* side, int at, int half) {
    return times_byte(-to_float<f16>(side[1], half), side, at / 2 * 2 + 1, half);
  }
};

// For float32 activations. The tensor cores sum the codes times the activations, and where there are offsets,
// the activations alone; a group's step and offset then multiply those sums. Nothing is rounded to 16 bits.
template <class Codes, class Side>
struct ExactIntegers : Policy {
  using Tile = jax_nvfp4::Tile<Codes::kBits, Side::kWords>;
  static constexpr int kWeightTerms = 1 + Side::kOffsets, kScaleSteps = Side::kScaleSteps;
  static constexpr float kRescale = 0x1p6f;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int at, uint32_t (&a)[kWeightTerms][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[0][i] = Codes::pair(tile.codes, 4 * at + i);
      if constexpr (Side::kOffsets) a[1][i] = power_of_two<bf16>(-6);
    }
  }

  static JAX_NVFP4_INLINE void factors(const Tile& tile, int at, float2 (&f)[kWeightTerms]) {
    f[0] = {Side::step(tile.side, at, 0), Side::step(tile.side, at, 1)};
    if constexpr (Side::kOffsets) {
      constexpr float kCentre = 1 << (Codes::kBits - 1);
      f[1] = {fmaf(f[0].x, kCentre, Side::offset(tile.side, at, 0)),
              fmaf(f[0].y, kCentre, Side::offset(tile.side, at, 1))};
    }
  }
};

// For 16-bit activations: the step, the offset and the weight are each rounded to bfloat16.
template <class Codes, class Side>
struct RoundedIntegers : Policy {
  using Exact = ExactIntegers<Codes, Side>;
  using Tile = typename Exact::Tile;
  static constexpr float kRescale = Exact::kRescale;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int at, uint32_t (&a)[kWeightTerms][4]) {
    float2 f[Exact::kWeightTerms];
    Exact::factors(tile, at, f);
    const uint32_t steps = round_to<bf16>(f[0].x, f[0].y);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = Codes::pair(tile.codes, 4 * at + i);
      if constexpr (Side::kOffsets) {
        const uint32_t offsets = mul<bf16>(round_to<bf16>(f[1].x, f[1].y), power_of_two<bf16>(-6));
        a[0][i] = fma_bf16(codes, broadcast<bf16>(steps, i % 2), broadcast<bf16>(offsets, i % 2));
      } else {
        a[0][i] = mul<bf16>(codes, broadcast<bf16>(steps, i % 2));
      }
    }
  }
};

}  // namespace jax_nvfp4
