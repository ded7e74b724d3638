// Arithmetic on *pairs*: two 16-bit floats in a 32-bit word, the first in its low half. One instruction works
// on both. The host, where the tests run the decoders, gets the same bits.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define JAX_NVFP4_INLINE __host__ __device__ __forceinline__

namespace jax_nvfp4 {

using bf16 = __nv_bfloat16;
using f16 = __half;

template <class To, class From>
JAX_NVFP4_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// 16 bits, in both halves.
constexpr uint32_t both(uint32_t half) { return half * 0x00010001u; }

constexpr uint32_t negate(uint32_t pair) { return pair ^ both(0x8000); }

// 2^exponent, in both halves. It must be a normal number of the type.
template <class Type>
constexpr uint32_t power_of_two(int exponent) {
  return both(std::is_same_v<Type, f16> ? (exponent + 15) << 10 : (exponent + 127) << 7);
}

template <class Type>
using Pair = std::conditional_t<std::is_same_v<Type, f16>, __half2, __nv_bfloat162>;

// The low (0) or the high (1) half of a pair. A bfloat16 is the top half of a float.
template <class Type>
JAX_NVFP4_INLINE float to_float(uint32_t pair, int half) {
  if constexpr (std::is_same_v<Type, f16>) {
    return half ? __high2float(bit_cast<__half2>(pair)) : __low2float(bit_cast<__half2>(pair));
  } else {
    return bit_cast<float>(half ? pair & 0xFFFF0000u : pair << 16);
  }
}

// The pair nearest to two floats.
template <class Type>
JAX_NVFP4_INLINE uint32_t round_to(float low, float high) {
  if constexpr (std::is_same_v<Type, f16>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

// Two floats, each as the sum of two bfloat16 terms: the nearest one, and what that misses. They keep 17
// bits.
struct Terms {
  uint32_t high, low;
};

JAX_NVFP4_INLINE Terms split_to_bf16(float first, float second) {
  const uint32_t high = round_to<bf16>(first, second);
  return {high, round_to<bf16>(first - to_float<bf16>(high, 0), second - to_float<bf16>(high, 1))};
}

// One half, in both. It costs nothing as an operand of the arithmetic below, which can select halves itself.
template <class Type>
JAX_NVFP4_INLINE uint32_t broadcast(uint32_t pair, int half) {
  const auto halves = bit_cast<Pair<Type>>(pair);
  return bit_cast<uint32_t>(half ? Pair<Type>(halves.y, halves.y) : Pair<Type>(halves.x, halves.x));
}

// The compiler never fuses this with an addition, which would change the rounding.
template <class Type>
JAX_NVFP4_INLINE uint32_t mul(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmul2_rn(bit_cast<Pair<Type>>(a), bit_cast<Pair<Type>>(b)));
}

JAX_NVFP4_INLINE uint32_t add_bf16(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hadd2_rn(bit_cast<Pair<bf16>>(a), bit_cast<Pair<bf16>>(b)));
}

// a * b + c, rounded once.
JAX_NVFP4_INLINE uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
#ifdef __CUDA_ARCH__
  return bit_cast<uint32_t>(
      __hfma2(bit_cast<Pair<bf16>>(a), bit_cast<Pair<bf16>>(b), bit_cast<Pair<bf16>>(c)));
#else
  const auto one = [&](int half) {
    return __double2bfloat16(double{to_float<bf16>(a, half)} * to_float<bf16>(b, half) +
                             to_float<bf16>(c, half));
  };
  return bit_cast<uint32_t>(Pair<bf16>(one(0), one(1)));
#endif
}

JAX_NVFP4_INLINE uint32_t max_bf16(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmax2(bit_cast<Pair<bf16>>(a), bit_cast<Pair<bf16>>(b)));
}

// The nearest number from 0 to 1. It costs nothing after a multiplication.
JAX_NVFP4_INLINE float saturate(float x) {
#ifdef __CUDA_ARCH__
  return __saturatef(x);
#else
  return fminf(fmaxf(x, 0), 1);
#endif
}

// (word & mask) | bits. Given two constants, the compiler would make it two instructions.
JAX_NVFP4_INLINE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
#ifdef __CUDA_ARCH__
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, (0xF0 & 0xCC) | 0xAA;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
#else
  return (word & mask) | bits;
#endif
}

// `by` is from 1 to 31.
JAX_NVFP4_INLINE uint32_t rotate_right(uint32_t word, int by) { return word >> by | word << (32 - by); }

// PTX's `prmt`. Nibble i of `selector` chooses byte i of the result: 0 to 3 are the bytes of `a`, and 4 to 7
// those of `b`. Adding 8 gives eight copies of that byte's top bit instead.
JAX_NVFP4_INLINE uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
#ifdef __CUDA_ARCH__
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
  return result;
#else
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint32_t byte = (uint64_t{b} << 32 | a) >> 8 * (selector & 7) & 0xFF;
    result |= (selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
#endif
}

}  // namespace jax_nvfp4
