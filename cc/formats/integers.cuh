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

// IQ4's sixteen levels, looked up four at a time as bytes, biased by 128.
struct Nonlinear {
  static constexpr int kBits = 4;

  static JAX_NVFP4_INLINE uint32_t pair(const uint32_t* words, int index) {
    const uint32_t word = words[index / 4];
    const uint32_t entries = word & 0x77777777, tables = (word >> 1 & 0x44444444) | 0x32103210;
    const auto levels = [&](int shift) {
      return permute(permute(0x3F2D1801, 0x766A5D4F, entries >> shift),
                     permute(0xA6998D81, 0xF1D9C5B5, entries >> shift), tables >> shift);
    };
    const uint32_t stream = permute(levels(0), levels(16), index / 2 % 2 ? 0x7632 : 0x5410);
    return centred_field<8>(&stream, index % 2);
  }
};

// Kinds of side data: the exact step and offset of one of a lane's two outputs, at an MMA step.

// Byte `index` of one half's stream, less `bias`, by way of the float 2^23 + byte.
JAX_NVFP4_INLINE float side_byte(const uint32_t* side, int index, int half, int bias = 0) {
  return bit_cast<float>(permute(side[index / 2], 0x4B000000, 0x7440 + 2 * half + index % 2)) -
         (0x1p23f + bias);
}

struct Steps {
  static constexpr int kWords = 4;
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
  static constexpr int kWords = 1 + kChunkK / Group / 2;
  static constexpr bool kOffsets = false;
  static JAX_NVFP4_INLINE float step(const uint32_t* side, int at, int half) {
    return to_float<f16>(side[0], half) * side_byte(side + 1, at * 16 / Group, half, 128);
  }
};

struct FactorsMinima {
  static constexpr int kWords = 6;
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

// For 16-bit activations, the step, the offset and the weight are each rounded to bfloat16. For float32 ones,
// `Exact` keeps 16 bits: the rounded product, what the roundings lost, and the offset are a term each.
template <class Codes, class Side, bool Exact>
struct Integers {
  using Type = bf16;
  using Tile = jax_nvfp4::Tile<Codes::kBits, Side::kWords>;
  static constexpr int kTerms = !Exact ? 1 : Side::kOffsets ? 3 : 2;
  static constexpr float kLift = 0x1p6f;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int at, uint32_t (&a)[kTerms][4]) {
    const float first = Side::step(tile.side, at, 0), second = Side::step(tile.side, at, 1);
    const Terms steps = split_to_bf16(first, second);
    Terms offsets = {};
    if constexpr (Side::kOffsets) {
      constexpr float kCentre = 1 << (Codes::kBits - 1);
      offsets = split_to_bf16(fmaf(first, kCentre, Side::offset(tile.side, at, 0)),
                              fmaf(second, kCentre, Side::offset(tile.side, at, 1)));
      offsets = {mul<bf16>(offsets.high, power_of_two<bf16>(-6)),
                 mul<bf16>(offsets.low, power_of_two<bf16>(-6))};
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto own = [i](uint32_t pair) { return broadcast<bf16>(pair, i % 2); };
      const uint32_t codes = Codes::pair(tile.codes, 4 * at + i);
      if constexpr (Side::kOffsets && !Exact) {
        a[0][i] = fma_bf16(codes, own(steps.high), own(offsets.high));
      } else {
        a[0][i] = mul<bf16>(codes, own(steps.high));
      }
      if constexpr (Exact) {
        const uint32_t lost = fma_bf16(codes, own(steps.high), negate_bf16(a[0][i]));
        a[1][i] = fma_bf16(codes, own(steps.low), lost);
        if constexpr (Side::kOffsets) {
          a[1][i] = fma_bf16(a[1][i], power_of_two<bf16>(0), own(offsets.low));
          a[2][i] = own(offsets.high);
        }
      }
    }
  }
};

}  // namespace jax_nvfp4
