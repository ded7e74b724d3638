// From a fragment of finished sums to the output: the global scale, the bias, one rounding.
#pragma once

#include "formats/pairs.cuh"
#include "plan.h"

namespace jax_nvfp4 {

__device__ __forceinline__ float4 add(float4 a, float4 b) {
  return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y), __fadd_rn(a.z, b.z), __fadd_rn(a.w, b.w)};
}

// `factors` are those of the lane's two outputs.
__device__ __forceinline__ void add_scaled(float4& sums, float4 group, float2 factors) {
  sums = {fmaf(group.x, factors.x, sums.x), fmaf(group.y, factors.x, sums.y),
          fmaf(group.z, factors.y, sums.z), fmaf(group.w, factors.y, sums.w)};
}

// Adds the segments' sums left to right. Every kernel must, or a row's bits would depend on the kernel.
__device__ __forceinline__ float4 add_segments(const uint8_t* first, int stride, int segments) {
  float4 sums[kMaxSegments];
#pragma unroll
  for (int s = 0; s < kMaxSegments; ++s)
    sums[s] = *reinterpret_cast<const float4*>(first + min(s, segments - 1) * stride);
#pragma unroll
  for (int s = 1; s < kMaxSegments; ++s) {
    if (s < segments) sums[0] = add(sums[0], sums[s]);
  }
  return sums[0];
}

// Whether a lane can store its two outputs as one word. With an odd N, every other row is misaligned.
__device__ __forceinline__ bool stores_words(const Params& p) {
  return p.out_dtype != Dtype::kF32 && p.n % 2 == 0;
}

// A lane's two outputs, `n` and `n + 1`.
struct Outputs {
  float scale[2];
  uint32_t bias[2];

  // Call before the main loop, since a miss after it would add a trip to memory. Nothing here waits for it.
  __device__ __forceinline__ void fetch(const Params& p, int n) {
    const uint32_t at[] = {min(uint32_t(n), p.n - 1u), min(n + 1u, p.n - 1u)};
    const uint32_t per_output = p.scale_per_output;
    scale[0] = p.scale[at[0] * per_output], scale[1] = p.scale[at[1] * per_output];
    bias[0] = bias[1] = 0;
    if (!p.bias) return;
    if (p.bias_dtype == Dtype::kF32) {
      bias[0] = static_cast<const uint32_t*>(p.bias)[at[0]],
      bias[1] = static_cast<const uint32_t*>(p.bias)[at[1]];
    } else {
      bias[0] = static_cast<const uint16_t*>(p.bias)[at[0]],
      bias[1] = static_cast<const uint16_t*>(p.bias)[at[1]];
    }
  }

  // Call after it: makes `bias` the bits of a float32.
  __device__ __forceinline__ void widen(const Params& p) {
#pragma unroll
    for (uint32_t& bits : bias) {
      bits = p.bias_dtype == Dtype::kF16 ? bit_cast<uint32_t>(to_float<f16>(bits, 0))
                                         : bits << (p.bias_dtype == Dtype::kBf16 ? 16 : 0);
    }
  }

  // `sums` is (n, column), (n, column + 1), (n + 1, column), (n + 1, column + 1). `words` is
  // `stores_words(p)`.
  __device__ __forceinline__ void store(const Params& p, int n, int column, float4 sums, float lift,
                                        bool words) const {
    const bool paired = p.source != Source::kReady;
    if (paired) sums.x = __fadd_rn(sums.x, sums.y), sums.z = __fadd_rn(sums.z, sums.w);
    const int64_t at = int64_t{column >> paired} * p.n + n;
    write(p, n, at, sums.x, sums.z, lift, words, n < p.n && column < p.columns);
    write(p, n, at + p.n, sums.y, sums.w, lift, words, n < p.n && column + 1 < p.columns && !paired);
  }

 private:
  __device__ __forceinline__ void write(const Params& p, int n, int64_t at, float first, float second,
                                        float lift, bool words, bool exists) const {
    first = fmaf(__fmul_rn(first, lift), scale[0], bit_cast<float>(bias[0]));
    second = fmaf(__fmul_rn(second, lift), scale[1], bit_cast<float>(bias[1]));
    const uint32_t pair = p.out_dtype == Dtype::kF16 ? bit_cast<uint32_t>(__floats2half2_rn(first, second))
                                                     : round_to_bf16(first, second);
    uint16_t* const narrow = static_cast<uint16_t*>(p.out) + at;
    float* const wide = static_cast<float*>(p.out) + at;
    if (words) {
      if (exists) *reinterpret_cast<uint32_t*>(narrow) = pair;
    } else if (p.out_dtype == Dtype::kF32) {
      if (exists) wide[0] = first;
      if (exists && n + 1 < p.n) wide[1] = second;
    } else {
      if (exists) narrow[0] = pair;
      if (exists && n + 1 < p.n) narrow[1] = pair >> 16;
    }
  }
};

}  // namespace jax_nvfp4
