// Dot products of E2M1 codes in integers. Doubled, the magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12.
#pragma once

#include "device/pairs.cuh"

namespace jax_nvfp4 {

constexpr uint32_t kSmallMagnitudes = 0x03020100, kLargeMagnitudes = 0x0C080604;
constexpr uint32_t kE2M1Signs = 0x88888888;

JAX_NVFP4_INLINE int dot_bytes(uint32_t a, uint32_t b, int sum) {
#ifdef __CUDA_ARCH__
  return __dp4a(int(a), int(b), sum);
#else
  for (int i = 0; i < 32; i += 8) sum += int8_t(a >> i) * int8_t(b >> i);
  return sum;
#endif
}

// Sixteen codes of the vector, as signed bytes.
struct VectorBlock {
  uint32_t table, bytes[4];

  // A byte for each of the four codes in the low half: doubled where it is positive, and otherwise zero,
  // since the sign bit makes `permute` repeat the top bit of a table entry.
  JAX_NVFP4_INLINE uint32_t positive_bytes(uint32_t codes) const {
    return permute(table, kLargeMagnitudes, codes);
  }

  JAX_NVFP4_INLINE explicit VectorBlock(uint2 codes, uint32_t table = kSmallMagnitudes) : table(table) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = i / 2 ? codes.y : codes.x, shift = i % 2 * 16;
      const uint32_t difference =
          positive_bytes(word >> shift) - positive_bytes((word ^ kE2M1Signs) >> shift);
      bytes[i] = (0x80808080 + difference) ^ 0x80808080;  // the bias keeps a borrow within its byte
    }
  }

  // Four times the dot product, exactly. The sums grow in the last bits of the float 1.5 * 2^23.
  JAX_NVFP4_INLINE float dot(uint2 codes) const {
    int positive = 0x4B400000, negative = 0x4B400000;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = i / 2 ? codes.y : codes.x, shift = i % 2 * 16;
      positive = dot_bytes(positive_bytes(word >> shift), bytes[i], positive);
      negative = dot_bytes(positive_bytes((word ^ kE2M1Signs) >> shift), bytes[i], negative);
    }
    return bit_cast<float>(positive) - bit_cast<float>(negative);
  }
};

}  // namespace jax_nvfp4
