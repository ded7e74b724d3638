// The epilogue: the arithmetic from finished sums to results, in float32. Every kernel uses it, which is why
// their bits agree. They differ only in how the results reach memory:
//
//   store.cuh               from registers
//   hopper/wide_store.cuh   through shared memory and TMA
//   experts/store.cuh       from registers, into the rows of their slots
//   heads.cuh               through `fused_qkv`'s norms and RoPE, into Q and the cache
//
// The packer orders a weight tile so that a lane's `FragC` is two adjacent outputs by two adjacent rows:
// x = (output, row), y = (output, row + 1), z = (output + 1, row), w = (output + 1, row + 1).
#pragma once

#include "device/arrays.cuh"
#include "device/mma.cuh"
#include "geometry.h"
#include "matmul/params.h"

namespace jax_nvfp4 {

// The first of the lane's two outputs within a weight tile, and of its two rows within a fragment.
__device__ __forceinline__ int lane_output() { return threadIdx.x % 32 / 4 * 2; }
__device__ __forceinline__ int lane_row() { return threadIdx.x % 4 * 2; }

// The identity of addition. Adding +0 would turn a -0 into +0.
constexpr float kNoAddend = -0.0f;

__device__ __forceinline__ FragC no_addends() { return {kNoAddend, kNoAddend, kNoAddend, kNoAddend}; }

// For formats that scale sums. `factors` are those of the lane's two outputs.
__device__ __forceinline__ void add_scaled(FragC& sums, FragC unscaled, float2 factors) {
  sums = times_plus(unscaled, {factors.x, factors.x, factors.y, factors.y}, sums);
}

// Adds the segments' sums from left to right. `read(segment)` gives one's.
template <class Read>
__device__ __forceinline__ FragC add_segments(int segments, Read read) {
  constexpr int kLoadsInFlight = 4;
  FragC total = no_addends();
  int first = 0;
#pragma unroll 1
  do {
    FragC sums[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      sums[i] = no_addends();
      if (i == 0 || first + i < segments) sums[i] = read(first + i);
    }
#pragma unroll
    for (const FragC& one : sums) total = add(total, one);
    first += kLoadsInFlight;
  } while (first < segments);
  return total;
}

// The same, where they lie `stride` apart in shared memory.
__device__ __forceinline__ FragC add_segments(uint32_t address, int stride, int segments) {
  return add_segments(segments,
                      [&](int segment) { return ptx::shared_as<const FragC>(address + segment * stride); });
}

// The sums of the lane's two outputs in its first or second row. Where those rows are the two terms of one
// row of activations, the first gets their sum, and the second is not a result.
__device__ __forceinline__ float2 sums_of_row(FragC c, bool second, bool two_terms) {
  if (second) return {c.y, c.w};
  return two_terms ? float2{__fadd_rn(c.x, c.y), __fadd_rn(c.z, c.w)} : float2{c.x, c.z};
}

// Every GLU is gate * sigmoid(slope * gate) * up. For GELU, that is because 1 + tanh(z) = 2 sigmoid(2z).
__device__ __forceinline__ float gated(float gate, float up, Glu glu) {
  float slope = -kLog2E;  // with the sigmoid's sign, and in base 2
  if (glu == Glu::kGelu) {
    constexpr float kLinear = -kLog2E * 1.5957691216057308f;  // 2 sqrt(2 / pi)
    slope = fmaf(__fmul_rn(gate, gate), kLinear * 0.044715f, kLinear);
  }
  if (glu == Glu::kClampedSilu) {
    constexpr float kLimit = 7;
    slope = -kLog2E * 1.702f;
    gate = ptx::min_or_nan(gate, kLimit);
    up = __fsub_rn(1, ptx::min_or_nan(-ptx::min_or_nan(up, kLimit), kLimit));  // its clip, plus one
  }
  const float sigmoid = ptx::reciprocal(__fadd_rn(1, ptx::exp2(__fmul_rn(slope, gate))));
  return __fmul_rn(__fmul_rn(gate, sigmoid), up);
}

// For two adjacent outputs.
struct Epilogue {
  float rescale;  // the format's `kRescale`
  float2 scale, bias;

  // `weight` is the index in a stack. Outputs past the last repeat it.
  static __device__ __forceinline__ Epilogue load(const MatmulParams& p, float rescale, int weight,
                                                  int output) {
    const uint32_t base = weight * p.n;
    const uint32_t first = base + min(uint32_t(output), p.n - 1u), second = base + min(output + 1u, p.n - 1u);
    const auto scale_of = [&](uint32_t at) { return p.w.scale[p.w.scale_per_output ? at : weight]; };
    Epilogue epilogue = {.rescale = rescale, .scale = {scale_of(first), scale_of(second)}, .bias = {0, 0}};
    if (p.bias) epilogue.bias = {load_one(p.bias, first), load_one(p.bias, second)};
    return epilogue;
  }

  // A GLU leaves its one result in `x`. `residual` includes any addend; without either, pass null.
  __device__ __forceinline__ float2 apply(float2 sums, Glu glu, const float2* residual) const {
    if (rescale != 1) sums = {__fmul_rn(sums.x, rescale), __fmul_rn(sums.y, rescale)};
    float2 values = {fmaf(sums.x, scale.x, bias.x), fmaf(sums.y, scale.y, bias.y)};
    if (residual) values = {__fadd_rn(values.x, residual->x), __fadd_rn(values.y, residual->y)};
    if (glu != Glu::kNone) values.x = gated(values.x, values.y, glu);
    return values;
  }
};

// Starts the epilogue's operands on their way into L1, at the price of one register during the main loop. The
// four lanes of a quad have the same `output`, and share out the operands. Give the result to `keep_alive`.
__device__ __forceinline__ uint32_t prefetch_epilogue(const MatmulParams& p, const NoHeads&, int weight,
                                                      int output) {
  const uint32_t at = weight * p.n + min(output, p.n - 1);
  const bool takes_bias = threadIdx.x % 2 && p.bias;
  return ptx::prefetch_l1(takes_bias ? p.bias.from(at).data
                                     : p.w.scale + (p.w.scale_per_output ? at : weight));
}

}  // namespace jax_nvfp4
