// Reading and writing `Floats`, and arithmetic on them that the compiler may not reorder or contract.
#pragma once

#include <cuda_fp8.h>

#include "device/arrays.h"
#include "device/pairs.cuh"
#include "device/ptx.cuh"

namespace jax_nvfp4 {

constexpr float kLog2E = 1.4426950408889634f;

// Four elements' bits, from an index that is a multiple of 4. Nothing here waits for them, so several fetches
// overlap until they are widened.
__device__ __forceinline__ uint4 fetch_four(Floats array, int64_t first) {
  if (array.dtype == Dtype::kF32) return static_cast<const uint4*>(array.data)[first >> 2];
  const uint2 halves = static_cast<const uint2*>(array.data)[first >> 2];
  return {halves.x, halves.y, 0, 0};
}

template <class Type>
__device__ __forceinline__ float4 widen_pairs(uint32_t first, uint32_t second) {
  return {to_float<Type>(first, 0), to_float<Type>(first, 1), to_float<Type>(second, 0),
          to_float<Type>(second, 1)};
}

__device__ __forceinline__ float4 widen_four(uint4 bits, Dtype dtype) {
  if (dtype == Dtype::kF32) return bit_cast<float4>(bits);
  return dtype == Dtype::kF16 ? widen_pairs<f16>(bits.x, bits.y) : widen_pairs<bf16>(bits.x, bits.y);
}

__device__ __forceinline__ uint32_t fetch_one(Floats array, uint32_t index) {
  return array.dtype == Dtype::kF32 ? static_cast<const uint32_t*>(array.data)[index]
                                    : static_cast<const uint16_t*>(array.data)[index];
}

__device__ __forceinline__ float widen_one(uint32_t bits, Dtype dtype) {
  const float from_f16 = to_float<f16>(bits, 0);  // both are worked out, so that there is no branch
  const float from_other = bit_cast<float>(bits << (dtype == Dtype::kBf16 ? 16 : 0));
  return dtype == Dtype::kF16 ? from_f16 : from_other;
}

__device__ __forceinline__ float load_one(Floats array, uint32_t index) {
  return widen_one(fetch_one(array, index), array.dtype);
}

// The two E4M3 in one half of a word, as float16. It is exact, and keeps NaN.
__device__ __forceinline__ uint32_t e4m3_to_f16(uint32_t word, int half = 0) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));  // free, where a shift is not
  return bit_cast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(halves[half], __NV_E4M3));
}

__device__ __forceinline__ uint32_t round_pair(float low, float high, Dtype dtype) {
  return dtype == Dtype::kF16 ? round_to<f16>(low, high) : round_to<bf16>(low, high);
}

// Rounds to nearest even. E4M3 saturates at 448.
__device__ __forceinline__ void store_four(Floats array, int64_t first, float4 v) {
  if (array.dtype == Dtype::kF32) {
    static_cast<float4*>(array.data)[first >> 2] = v;
  } else if (array.dtype == Dtype::kE4M3) {
    static_cast<uint32_t*>(array.data)[first >> 2] = __nv_fp8x4_e4m3(v).__x;
  } else {
    static_cast<uint2*>(array.data)[first >> 2] = {round_pair(v.x, v.y, array.dtype),
                                                   round_pair(v.z, v.w, array.dtype)};
  }
}

__device__ __forceinline__ void store_two(Floats array, int64_t first, float2 v) {
  if (array.dtype == Dtype::kF32) {
    static_cast<float2*>(array.data)[first >> 1] = v;
  } else {
    static_cast<uint32_t*>(array.data)[first >> 1] = round_pair(v.x, v.y, array.dtype);
  }
}

__device__ __forceinline__ void store_one(Floats array, int64_t index, float value) {
  if (array.dtype == Dtype::kF32) {
    static_cast<float*>(array.data)[index] = value;
  } else {
    static_cast<uint16_t*>(array.data)[index] = round_pair(value, 0, array.dtype);
  }
}

// The sum over each aligned group of `lanes`, in a fixed order, in all of them.
__device__ __forceinline__ float sum_over_lanes(float value, int lanes = 32) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < lanes) value = __fadd_rn(value, __shfl_xor_sync(ptx::kAllLanes, value, distance));
  }
  return value;
}

__device__ __forceinline__ float add_squares(float sum, float4 v) {
  return fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, fmaf(v.x, v.x, sum))));
}

__device__ __forceinline__ float4 times(float4 a, float4 b) {
  return {__fmul_rn(a.x, b.x), __fmul_rn(a.y, b.y), __fmul_rn(a.z, b.z), __fmul_rn(a.w, b.w)};
}

__device__ __forceinline__ float4 times(float4 a, float b) { return times(a, {b, b, b, b}); }

__device__ __forceinline__ float4 add(float4 a, float4 b) {
  return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y), __fadd_rn(a.z, b.z), __fadd_rn(a.w, b.w)};
}

__device__ __forceinline__ float4 times_plus(float4 a, float4 b, float4 c) {
  return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
}

}  // namespace jax_nvfp4
