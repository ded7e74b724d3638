// The online softmax's arithmetic, which every attention kernel shares to the bit. Logits are in base 2.
//
// A lane has two of a warp's 16 rows: a float2 is a value for each, and a `FragC` two values for each.
#pragma once

#include <cfloat>

#include "attention/products.cuh"

namespace jax_nvfp4 {

constexpr float kNoMax = -FLT_MAX;  // finite, so that a difference of two is not NaN

__device__ __forceinline__ float2 larger(float2 a, float2 b) { return {fmaxf(a.x, b.x), fmaxf(a.y, b.y)}; }

// What sums are multiplied by when their maximum rises.
__device__ __forceinline__ float rescaling(float old_max, float new_max) {
  return ptx::exp2(__fsub_rn(old_max, new_max));
}

__device__ __forceinline__ float4 rescaling(float2 old_max, float2 new_max) {
  const float first = rescaling(old_max.x, new_max.x), second = rescaling(old_max.y, new_max.y);
  return {first, first, second, second};
}

// cap * tanh(logit / cap), to a relative 4e-6. `tanh.approx` has only 11 bits. Near zero the form with an
// exponential cancels, and the series takes over.
__device__ __forceinline__ float capped(const AttentionParams& p, float logit) {
  const float x = __fmul_rn(logit, p.inverse_logit_cap);
  const float tanh = fmaf(-2, ptx::reciprocal(__fadd_rn(ptx::exp2(__fmul_rn(x, 2 * kLog2E)), 1)), 1);
  const float tanh_over_x = fmaf(__fmul_rn(x, x), -1.0f / 3, 1);
  return fabsf(x) < 1.0f / 16 ? __fmul_rn(logit, tanh_over_x) : __fmul_rn(p.logit_cap, tanh);
}

// Makes scores into logits, with each row's factor.
template <int Tiles>
__device__ __forceinline__ void to_logits(FragC (&scores)[Tiles], float2 factors) {
#pragma unroll
  for (int i = 0; i < Tiles; ++i) scores[i] = times(scores[i], {factors.x, factors.x, factors.y, factors.y});
}

// Caps the logits of the tokens from `start`, masks those that a row cannot see unless `all_seen`, and
// returns the rows' maxima.
template <int Tiles>
__device__ __forceinline__ float2 cap_and_mask(const AttentionParams& p, FragC (&scores)[Tiles],
                                               const Range (&seen)[2], int start, bool all_seen) {
  if (!all_seen || p.soft_cap > 0) {  // so that the usual step takes one branch
    if (p.soft_cap > 0) {
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        FragC& s = scores[tile];
        s = {capped(p, s.x), capped(p, s.y), capped(p, s.z), capped(p, s.w)};
      }
    }
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      const int at = start + 8 * tile + threadIdx.x % 4 * 2;
      FragC& s = scores[tile];
      s = {seen[0].has(at) ? s.x : -INFINITY, seen[0].has(at + 1) ? s.y : -INFINITY,
           seen[1].has(at) ? s.z : -INFINITY, seen[1].has(at + 1) ? s.w : -INFINITY};
    }
  }
  float2 maxima = {kNoMax, kNoMax};
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    const FragC& s = scores[tile];
    maxima = larger(maxima, {fmaxf(s.x, s.y), fmaxf(s.z, s.w)});
  }
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {  // over the quad
    maxima = larger(maxima, {__shfl_xor_sync(ptx::kAllLanes, maxima.x, distance),
                             __shfl_xor_sync(ptx::kAllLanes, maxima.y, distance)});
  }
  return maxima;
}

// Eight tokens' unnormalized probabilities, as half of a `FragA`.
template <class Type>
__device__ __forceinline__ uint2 to_probabilities(FragC logits, float2 maxima) {
  const auto exponential = [](float logit, float max) { return ptx::exp2(__fsub_rn(logit, max)); };
  return {round_to<Type>(exponential(logits.x, maxima.x), exponential(logits.y, maxima.x)),
          round_to<Type>(exponential(logits.z, maxima.y), exponential(logits.w, maxima.y))};
}

// The softmax's denominators. The tensor cores add them up too, as P times ones, from P as it was rounded.
template <class Layout>
__device__ __forceinline__ void add_probabilities(FragC& row_sums, const StepProbabilities<Layout>& p) {
  using Type = typename Layout::Type;
  constexpr uint32_t kOnes = power_of_two<Type>(0);
#pragma unroll
  for (const FragA& part : p) ptx::mma<Type>(row_sums, part, kOnes, kOnes);
}

// A warp's state over a span, for `Slices` slices of the features.
template <class Layout, int Slices>
struct SpanSums {
  OutputSlice<Layout> slices[Slices];
  FragC row_sums = {};
  float2 row_max = {kNoMax, kNoMax};

  // Adds a step. It calls `await_values` as late as it can.
  template <class Wait>
  __device__ __forceinline__ void add(const FragC (&logits)[Layout::kStep / 8], float2 step_max,
                                      uint32_t values, int first_slice, Wait await_values) {
    const float2 new_max = larger(row_max, step_max);
    const float4 factors = rescaling(row_max, new_max);
    row_max = new_max;
    StepProbabilities<Layout> p;
#pragma unroll
    for (int tile = 0; tile < Layout::kStep / 8; ++tile) {
      const uint2 half = to_probabilities<typename Layout::Type>(logits[tile], row_max);
      p[tile / 2][tile % 2 * 2] = half.x;
      p[tile / 2][tile % 2 * 2 + 1] = half.y;
    }
    row_sums = times(row_sums, factors);
    add_probabilities<Layout>(row_sums, p);
    await_values();
#pragma unroll
    for (int i = 0; i < Slices; ++i) {
      slices[i].rescale(factors);
      slices[i].add(p, values, 0, first_slice + i);
    }
  }
};

// The spans so far and the next, each with the `rescaling` to their common maximum.
__device__ __forceinline__ float merge(float total, float total_factor, float span, float span_factor) {
  return fmaf(span, span_factor, __fmul_rn(total, total_factor));
}

__device__ __forceinline__ FragC merge(FragC total, float4 total_factors, FragC span, float4 span_factors) {
  return times_plus(span, span_factors, times(total, total_factors));
}

// The sink's logit, for one of the call's queries' heads.
__device__ __forceinline__ float sink_logit(const AttentionParams& p, int query_head) {
  if (!p.sinks) return -INFINITY;
  return __fmul_rn(load_one(p.sinks, query_head % (p.kv_heads.value * p.group.value)), kLog2E);
}

// A sink joins the denominator once, after all the spans.
__device__ __forceinline__ float with_sink(float row_sum, float row_max, float sink) {
  return __fadd_rn(row_sum, rescaling(sink, row_max));
}

// The gate comes before the test for totals that are not finite, so a NaN in it spoils its head too.
__device__ __forceinline__ float gated(float total, float gate) {
  return __fmul_rn(total, ptx::reciprocal(__fadd_rn(1, ptx::exp2(__fmul_rn(gate, -kLog2E)))));
}

// What a row's totals are multiplied by at the end. It is `spoiled` if any of them is not finite. A value
// that is NaN does that to one feature where all rows see it, but to the whole head where `move_nans_to_keys`
// ran, and a row's result may not depend on which it was.
__device__ __forceinline__ float output_factor(const AttentionParams& p, float v_scale, int position,
                                               float row_sum, bool spoiled) {
  if (position < 0) return 0;
  return spoiled || beyond_table(p, position) ? NAN : __fdiv_rn(v_scale, row_sum);
}

// Adding zero settles the sign of a zero, which empty spans could have changed.
__device__ __forceinline__ float to_output(float total, float factor) { return fmaf(total, factor, 0); }

}  // namespace jax_nvfp4
