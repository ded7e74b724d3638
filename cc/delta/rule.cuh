// All the arithmetic of the delta rule. Every rounding is spelled out, so that the compiler cannot contract
// it in one kernel and not in another.
#pragma once

#include "delta/delta.h"
#include "device/team.cuh"

namespace jax_nvfp4::delta {

// Before and after the recurrence, a warp takes one head. A lane's `i`th feature is `32 * i + lane`.
constexpr int kPerLane = kHeadDim / 32;
using Features = float[kPerLane];

__device__ __forceinline__ float exponential(float x) { return ptx::exp2(__fmul_rn(x, kLog2E)); }
__device__ __forceinline__ float sigmoid(float x) { return ptx::reciprocal(__fadd_rn(1, exponential(-x))); }
__device__ __forceinline__ float silu(float x) { return __fmul_rn(x, sigmoid(x)); }

__device__ __forceinline__ float sum_of_squares(const Features& x) {
  return sum_over_lanes(add_squares(0, {x[0], x[1], x[2], x[3]}));
}

// The convolution of `window`, which is oldest first, with its SiLU, and the L2 norm if `head` is Q's or K's.
__device__ __forceinline__ void mix(const Params& p, int head, const float4 (&taps)[kPerLane],
                                    const Features* window, Features& mixed) {
  constexpr float kUnitEps = 1e-6f, kQueryScale = 0.08838834764831845f;  // 1 / sqrt(kHeadDim)
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const float older = fmaf(taps[i].y, window[1][i], __fmul_rn(taps[i].x, window[0][i]));
    mixed[i] = silu(fmaf(taps[i].w, window[3][i], fmaf(taps[i].z, window[2][i], older)));
  }
  if (head >= 2 * p.key_heads.value) return;
  const float inverse_norm = ptx::rsqrt(__fadd_rn(sum_of_squares(mixed), kUnitEps));
  const float scale = __fmul_rn(inverse_norm, head < p.key_heads.value ? kQueryScale : 1);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) mixed[i] = __fmul_rn(mixed[i], scale);
}

// The bits from which one token's gates follow, for one value head. Fetching them waits for nothing.
struct GateInputs {
  uint32_t a, b, a_log, dt_bias;

  template <class Reader = PlainReader>
  __device__ __forceinline__ static GateInputs fetch(const Params& p, int token, int head,
                                                     Reader&& reader = {}) {
    return {reader.one(p.a.of(token), head), reader.one(p.b.of(token), head), fetch_one(p.a_log, head),
            fetch_one(p.dt_bias, head)};
  }

  __device__ __forceinline__ Gates gates(const Params& p, int save_slot) const {
    const float x = __fadd_rn(widen_one(a, p.a.first.dtype), widen_one(dt_bias, p.dt_bias.dtype));
    const float softplus = __fadd_rn(fmaxf(x, 0), log1pf(exponential(-fabsf(x))));
    return {.decay = exponential(-__fmul_rn(exponential(widen_one(a_log, p.a_log.dtype)), softplus)),
            .beta = sigmoid(widen_one(b, p.b.first.dtype)),
            .save_slot = save_slot};
  }
};

// The same for the gated norm.
struct NormInputs {
  uint32_t z[kPerLane], gain[kPerLane];

  template <class Reader = PlainReader>
  __device__ __forceinline__ static NormInputs fetch(const Params& p, int token, int head, int lane,
                                                     Reader&& reader = {}) {
    NormInputs inputs;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      inputs.z[i] = reader.one(p.z.of(token), head * kHeadDim + 32 * i + lane);
      inputs.gain[i] = fetch_one(p.norm, 32 * i + lane);
    }
    return inputs;
  }

  __device__ __forceinline__ void gated_gains(const Params& p, Features& gains) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      gains[i] = __fmul_rn(widen_one(gain[i], p.norm.dtype), silu(widen_one(z[i], p.z.first.dtype)));
    }
  }
};

__device__ __forceinline__ void rms_normalize(Features& y, const Features& gains, float eps) {
  const float scale = ptx::rsqrt(fmaf(sum_of_squares(y), 1.0f / kHeadDim, eps));
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) y[i] = __fmul_rn(__fmul_rn(y[i], scale), gains[i]);
}

// The recurrence. A head's state has a *column* of kHeadDim floats for each feature of V, and no column
// depends on another. With S one column and v its feature, a token does:
//
//   change = beta * (v - decay * (S . k));   S = decay * S + change * k;   result = S . q
//
// `kParts` lanes share a column. Part j holds the groups of four floats j, j + kParts, and so on.
constexpr int kParts = 8;

// One lane's part of a column, or of q or k.
struct Part {
  static constexpr int kGroups = kHeadDim / 4 / kParts;
  float4 groups[kGroups];

  // `Once` is for global memory that the caches need not keep.
  template <bool Once = false>
  __device__ __forceinline__ static Part load(const float* whole, int part) {
    Part loaded;
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const float4* const from = reinterpret_cast<const float4*>(whole) + i * kParts + part;
      loaded.groups[i] = Once ? __ldcs(from) : *from;
    }
    return loaded;
  }

  // To the pool, which is not read again before the next step.
  __device__ __forceinline__ void store(float* whole, int part) const {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) __stcs(reinterpret_cast<float4*>(whole) + i * kParts + part, groups[i]);
  }

  // This part's share of a dot product, in two chains of multiply-adds.
  __device__ __forceinline__ float dot(const Part& other) const {
    float even = 0, odd = 0;
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      even = fmaf(groups[i].z, other.groups[i].z, fmaf(groups[i].x, other.groups[i].x, even));
      odd = fmaf(groups[i].w, other.groups[i].w, fmaf(groups[i].y, other.groups[i].y, odd));
    }
    return __fadd_rn(even, odd);
  }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (float4& group : groups) group = times(group, factor);
  }

  __device__ __forceinline__ void add(float factor, const Part& other) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      groups[i] = times_plus({factor, factor, factor, factor}, other.groups[i], groups[i]);
    }
  }
};

// Adds up the parts' shares as a binary tree, neighbours first. Consecutive parts are `Stride` lanes apart.
// `meanwhile(level)` is other work, for while each level's shuffles are in flight.
template <int Stride, int Columns, class Work>
__device__ __forceinline__ void sum_over_parts(float (&shares)[Columns], Work meanwhile) {
  static_assert(kParts == 1 << 3);
#pragma unroll
  for (int level = 0; level < 3; ++level) {
    float others[Columns];
#pragma unroll
    for (int c = 0; c < Columns; ++c) others[c] = __shfl_xor_sync(ptx::kAllLanes, shares[c], Stride << level);
    meanwhile(level);
#pragma unroll
    for (int c = 0; c < Columns; ++c) shares[c] = __fadd_rn(shares[c], others[c]);
  }
}

template <int Stride, int Columns>
__device__ __forceinline__ void sum_over_parts(float (&shares)[Columns]) {
  sum_over_parts<Stride>(shares, [](int) {});
}

// The same tree, where one thread has all the shares of four columns.
__device__ __forceinline__ float4 sum_of_parts(const float4 (&s)[kParts]) {
  return add(add(add(s[0], s[1]), add(s[2], s[3])), add(add(s[4], s[5]), add(s[6], s[7])));
}

// `recalled` is S . k, before the decay. It comes last, so only one instruction waits for it.
__device__ __forceinline__ float change(float decay, float beta, float v, float recalled) {
  return fmaf(-__fmul_rn(beta, decay), recalled, __fmul_rn(beta, v));
}

}  // namespace jax_nvfp4::delta
