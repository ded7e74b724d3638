// Arithmetic on two 16-bit floats in a word. It gives the same bits on the host, where the tests run it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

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

constexpr uint32_t both(uint32_t half) { return half * 0x00010001u; }

// 2^exponent, in both halves.
template <class Type>
constexpr uint32_t power_of_two(int exponent) {
  return both(std::is_same_v<Type, f16> ? (exponent + 15) << 10 : (exponent + 127) << 7);
}

template <class Type>
using Pair = std::conditional_t<std::is_same_v<Type, f16>, __half2, __nv_bfloat162>;

template <class Type>
JAX_NVFP4_INLINE float to_float(uint32_t pair, int half) {
  if constexpr (std::is_same_v<Type, f16>) {
    return half ? __high2float(bit_cast<__half2>(pair)) : __low2float(bit_cast<__half2>(pair));
  } else {
    return bit_cast<float>(half ? pair & 0xFFFF0000u : pair << 16);
  }
}

template <class Type>
JAX_NVFP4_INLINE uint32_t round_to(float low, float high) {
  if constexpr (std::is_same_v<Type, f16>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

// Two floats as the sum of two bfloat16 terms each, to 17 bits.
struct Terms {
  uint32_t high, low;
};

JAX_NVFP4_INLINE Terms split_to_bf16(float first, float second) {
  const uint32_t high = round_to<bf16>(first, second);
  return {high, round_to<bf16>(first - to_float<bf16>(high, 0), second - to_float<bf16>(high, 1))};
}

// One half, in both. The multiplier does this for free.
template <class Type>
JAX_NVFP4_INLINE uint32_t broadcast(uint32_t pair, int half) {
  const auto halves = bit_cast<Pair<Type>>(pair);
  return bit_cast<uint32_t>(half ? Pair<Type>(halves.y, halves.y) : Pair<Type>(halves.x, halves.x));
}

template <class Type>
JAX_NVFP4_INLINE uint32_t mul(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmul2_rn(bit_cast<Pair<Type>>(a), bit_cast<Pair<Type>>(b)));
}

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

JAX_NVFP4_INLINE uint32_t rotate_right(uint32_t word, int by) { return word >> by | word << (32 - by); }

// Byte i of the result is the byte of (a, b) that nibble i of `selector` names, from 0 to 7. From 8 to 15,
// it is eight copies of that byte's top bit.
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
