// The softmax's arithmetic, which every attention kernel shares to the bit.
//
// A lane has two of a warp's 16 rows: a float2 is a value for each, and a float4 two values for each.
#pragma once

#include <cfloat>

#include "attention/operands.cuh"

namespace jax_nvfp4 {

constexpr float kNoPeak = -FLT_MAX;  // finite, so that a difference of two is not NaN

__device__ __forceinline__ float2 larger(float2 a, float2 b) { return {fmaxf(a.x, b.x), fmaxf(a.y, b.y)}; }

// What sums shrink by when their maximum rises.
__device__ __forceinline__ float decay(float from, float to) { return ptx::exp2(__fsub_rn(from, to)); }

__device__ __forceinline__ float4 decay(float2 from, float2 to) {
  const float first = decay(from.x, to.x), second = decay(from.y, to.y);
  return {first, first, second, second};
}

// Makes products into logits, hides those that a row cannot see, and returns the rows' maxima.
template <int Tiles>
__device__ __forceinline__ float2 to_logits(float4 (&scores)[Tiles], float2 factors, const Range (&seen)[2],
                                            int start, bool all_seen) {
#pragma unroll
  for (float4& tile : scores) tile = times(tile, {factors.x, factors.x, factors.y, factors.y});
  if (!all_seen) {
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      const int at = start + 8 * tile + threadIdx.x % 4 * 2;
      float4& s = scores[tile];
      s = {seen[0].has(at) ? s.x : -INFINITY, seen[0].has(at + 1) ? s.y : -INFINITY,
           seen[1].has(at) ? s.z : -INFINITY, seen[1].has(at + 1) ? s.w : -INFINITY};
    }
  }
  float2 peak = {kNoPeak, kNoPeak};
#pragma unroll
  for (const float4& s : scores) peak = larger(peak, {fmaxf(s.x, s.y), fmaxf(s.z, s.w)});
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    peak = larger(
        peak, {__shfl_xor_sync(0xFFFFFFFF, peak.x, distance), __shfl_xor_sync(0xFFFFFFFF, peak.y, distance)});
  }
  return peak;
}

// A tile's weights, as half of an A operand.
template <class Type>
__device__ __forceinline__ uint2 to_weights(float4 logits, float2 peak) {
  return {round_to<Type>(decay(logits.x, peak.x), decay(logits.y, peak.x)),
          round_to<Type>(decay(logits.z, peak.y), decay(logits.w, peak.y))};
}

// The tensor cores add up the weights too, as they were rounded.
template <class Type>
__device__ __forceinline__ void add_weights(float4& sums, const uint32_t (&weights)[kStepTokens / 16][4]) {
#pragma unroll
  for (const auto& a : weights) ptx::mma<Type>(sums, a, power_of_two<Type>(0), power_of_two<Type>(0));
}

// A warp's sums over a span, for `Slices` slices of the features.
template <class Layout, int Slices>
struct SpanSums {
  SliceSums<Layout> slices[Slices];
  float4 weight_sums = {};
  float2 peak = {kNoPeak, kNoPeak};

  // Adds a step, whose rows have the maxima `step_peak`. It calls `await_values` as late as it can.
  template <class Wait>
  __device__ __forceinline__ void add(const float4 (&logits)[kStepTokens / 8], float2 step_peak,
                                      uint32_t values, int first_slice, Wait await_values) {
    const float2 raised = larger(peak, step_peak);
    const float4 shrink = decay(peak, raised);
    peak = raised;
    uint32_t weights[kStepTokens / 16][4];
#pragma unroll
    for (int tile = 0; tile < kStepTokens / 8; ++tile) {
      const uint2 half = to_weights<typename Layout::Type>(logits[tile], peak);
      weights[tile / 2][tile % 2 * 2] = half.x, weights[tile / 2][tile % 2 * 2 + 1] = half.y;
    }
    weight_sums = times(weight_sums, shrink);
    add_weights<typename Layout::Type>(weight_sums, weights);
    await_values();
#pragma unroll
    for (int i = 0; i < Slices; ++i) {
      for (float4& tile : slices[i].tiles) tile = times(tile, shrink);
      slices[i].add(weights, values, 0, first_slice + i);
    }
  }
};

// The spans so far and the next, each with the `decay` to their common maximum.
__device__ __forceinline__ float merge(float total, float total_decay, float span, float span_decay) {
  return fmaf(span, span_decay, __fmul_rn(total, total_decay));
}

__device__ __forceinline__ float4 merge(float4 total, float4 total_decay, float4 span, float4 span_decay) {
  return times_plus(span, span_decay, times(total, total_decay));
}

__device__ __forceinline__ float output_factor(const AttentionParams& p, float v_scale, int position,
                                               float sum) {
  return position < 0 ? 0 : beyond_table(p, position) ? NAN : __fdiv_rn(v_scale, sum);
}

// Adding zero settles the sign of a zero, which empty spans could have changed.
__device__ __forceinline__ float to_output(float total, float factor) { return fmaf(total, factor, 0); }

}  // namespace jax_nvfp4
