// NVFP4 and MXFP4: E2M1 codes, decoded without a table.
//
// Put a code's sign at bit 15, and its three other bits at 8..6. That is a bfloat16 with the same exponent
// field and mantissa, the subnormal 0.5 included. The biases are 1 and 127, so it is too small by 2^126.
//
// One word holds a step's four registers, and the packer places their bits so that each is cheap to reach:
//
//   register 0   is in place, under the mask 0x81C0 of each half
//   register 1   is in place after a rotation of the word by 3
//   register 2   after a rotation by 6
//   register 3   has the bits left over, 0x001B. Multiplying by 0x888 adds three shifted copies of them,
//                which reach the mask's four bits. The packer chooses them so that the sum is the code.
#pragma once

#include "formats/tile.cuh"

namespace jax_nvfp4 {

constexpr uint32_t kE2m1Leftover = both(0x001B);
constexpr uint32_t kE2m1Gather = 0x888;

// A word with register `reg`'s signs at bit 15 and its magnitudes at bits 8..6, among other registers' bits.
JAX_NVFP4_INLINE uint32_t place_e2m1(uint32_t word, int reg) {
  if (reg == 0) return word;
  if (reg == 3) return (word & kE2m1Leftover) * kE2m1Gather;
  return rotate_right(word, 3 * reg);
}

// The same with the magnitudes at bits 11..9, where a float16 needs them: three bits less of rotation.
JAX_NVFP4_INLINE uint32_t place_e2m1_for_f16(uint32_t word, int reg) {
  if (reg == 0) return word << 3;
  if (reg == 3) return (word & kE2m1Leftover) * (kE2m1Gather << 3);
  return place_e2m1(word, reg - 1);
}

// The two codes of a register, times 2^-126 as bf16, or times 2^-14 as f16.
template <class Type>
JAX_NVFP4_INLINE uint32_t e2m1_pair(uint32_t word, int reg) {
  const uint32_t placed = place_e2m1(word, reg);
  if constexpr (std::is_same_v<Type, bf16>) {
    return placed & both(0x81C0);
  } else {
    return (placed & both(0x8000)) | (place_e2m1_for_f16(word, reg) & both(0x0E00));
  }
}

// An E4M3 scale for every step. A code times its scale is exact in both types, for every finite scale.
template <class T>
struct Nvfp4 : Policy {
  using Type = T;
  using Tile = jax_nvfp4::Tile<4, 4>;
  static constexpr float kRescale = 0x1p7f;
  static constexpr bool kFusesHeads = true;

  // Both outputs' scales, as large as the type allows: that makes up for all but 2^7 of what the codes lack.
  //
  // The packer has moved the scales' signs to the codes. It has also rotated each half of a side word, so
  // that the even step's scale is at bits 10..4, and the odd step's gets there when the half's bytes are
  // swapped.
  static JAX_NVFP4_INLINE uint32_t scales(const Tile& tile, int step) {
    const uint32_t word = tile.side[step / 2];
    const uint32_t bits = (step % 2 ? permute(word, 0, 0x2301) : word) & both(0x07F0);
    if constexpr (std::is_same_v<T, bf16>) {  // from scale * 2^-120 to scale * 2^119
      return mul<T>(mul<T>(bits, power_of_two<T>(127)), power_of_two<T>(112));
    } else {  // from scale * 2^-8 to scale * 2^7
      return mul<T>(bits << 3, power_of_two<T>(15));
    }
  }

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
    const uint32_t scale = scales(tile, step);
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      a[0][reg] = mul<T>(e2m1_pair<T>(tile.codes[step], reg), broadcast<T>(scale, output_of(reg)));
    }
  }
};

// A power of two for every two steps, stored as a byte that is a bfloat16's exponent field. The scales span
// all of that type's range and cannot make up for what the codes lack, so that takes another multiplication.
struct Mxfp4 : Policy {
  using Tile = jax_nvfp4::Tile<4, 2>;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
    const uint32_t word = tile.side[step / 4];
    const bool in_high_bytes = step / 2 % 2;
    const uint32_t exponents = (in_high_bytes ? word >> 1 : word << 7) & both(0x7F80);
    const uint32_t scales = max_bf16(exponents, both(0x0040));  // a byte of 0 means the subnormal 2^-127
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const uint32_t codes = mul<bf16>(e2m1_pair<bf16>(tile.codes[step], reg), power_of_two<bf16>(126));
      a[0][reg] = mul<bf16>(codes, broadcast<bf16>(scales, output_of(reg)));
    }
  }
};

}  // namespace jax_nvfp4
