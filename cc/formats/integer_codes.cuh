// The codes of GGUF's integer formats, as bfloat16.
//
// A bfloat16 whose high byte is zero is its low byte times 2^-133: the subnormals and the first binade are
// evenly spaced. So masking a code converts it. One exact multiply-add then scales it by 2^127, the largest
// power of two that the type has, and subtracts a *centre*. That leaves it too small by 2^6.
#pragma once

#include "formats/tile.cuh"

namespace jax_nvfp4 {

constexpr int kCodeExponent = -6;  // decoded codes are their values times 2 to this

// Two codes of `Bits` bits, less a centre. The low halves of `words` are one stream of codes and the high
// halves another, and `index` counts along both. `minus_centre` is scaled as the result is.
template <int Bits>
JAX_NVFP4_INLINE uint32_t centred_codes(const uint32_t* words, int index, uint32_t minus_centre) {
  constexpr uint32_t kMask = (1 << Bits) - 1;
  const int word = index * Bits / 16;
  const int start = index * Bits % 16;
  int place = 0;  // of the code's lowest bit in the low byte
  uint32_t codes;
  if (start + Bits > 16) {  // it continues in the next word
    const int here = 16 - start;
    const uint32_t low_bits = words[word] >> start & both(kMask >> (Bits - here));
    const uint32_t high_bits = words[word + 1] << here & both(kMask >> here << here);
    codes = low_bits | high_bits;
  } else if (Bits == 8) {
    codes = permute(words[word], 0, start ? 0x4341 : 0x4240);
  } else {
    // A code that lies within a byte can stay where it is in that byte, since the multiplication can make up
    // for it. Codes of a low byte then need no shift, and those of a high byte share one.
    if (start % 8 + Bits <= 8) place = start % 8;
    codes = words[word] >> (start - place) & both(kMask << place);
  }
  return fma_bf16(codes, power_of_two<bf16>(127 - place), minus_centre);
}

// The kinds of codes. `pair(words, index)` gives the lane's register `index`, of 32, less the middle code.

// Evenly spaced levels.
template <int Bits>
struct Linear {
  static constexpr int kBits = Bits;
  static constexpr uint32_t kMinusMiddle = negate(power_of_two<bf16>(Bits - 1 + kCodeExponent));

  static JAX_NVFP4_INLINE uint32_t pair(const uint32_t* words, int index) {
    return centred_codes<Bits>(words, index, kMinusMiddle);
  }
};

// IQ4's sixteen levels, which are signed bytes. Each half of a word holds the four codes of two registers.
//
// `permute` looks up four codes at once in a table of eight bytes. Codes 0 to 7 have negative levels and
// codes 8 to 15 positive ones, so there are two tables of magnitudes. A code of the other table has its top
// bit set, for which `permute` gives copies of a magnitude's top bit: zero.
struct Nonlinear {
  static constexpr int kBits = 4;

  static JAX_NVFP4_INLINE uint32_t pair(const uint32_t* words, int index) {
    const uint32_t codes = words[index / 4] >> (index / 2 % 2 * 16);
    const uint32_t negative = permute(0x4153687F, 0x0A162331, codes);
    const uint32_t positive = permute(0x26190D01, 0x71594535, codes ^ 0x8888);
    const uint32_t levels_plus_128 = 0x80808080 + positive - negative;
    return Linear<8>::pair(&levels_plus_128, index % 2);
  }
};

}  // namespace jax_nvfp4
