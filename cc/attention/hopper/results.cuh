// A consumer's total of the spans so far, and its way to global memory.
//
// The arithmetic is that of `Totals`. But here the tensor cores are idle while the results are stored, so the
// caller brings the factors, and the stores are wide.
#pragma once

#include "attention/softmax.cuh"

namespace jax_nvfp4::hopper_prefill {

// Word i of a quad's lane j changes places with word j of its lane i.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool is_upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      uint32_t &low = words[i], &high = words[i + distance];
      const uint32_t received = __shfl_xor_sync(ptx::kAllLanes, is_upper ? low : high, distance);
      low = is_upper ? received : low;
      high = is_upper ? high : received;
    }
  }
}

// Of every eight features, a lane has an adjacent pair in each of its two rows. `r` picks the row.
template <int Pairs>
class Results {
 public:
  __device__ __forceinline__ void add_span(const FragC (&sums)[Pairs], FragC row_sums, float2 row_max) {
    const float2 new_max = larger(row_max_, row_max);
    const float4 total_factors = rescaling(row_max_, new_max), span_factors = rescaling(row_max, new_max);
    row_max_ = new_max;
    row_sums_ = merge(row_sums_, total_factors, row_sums, span_factors);
#pragma unroll
    for (int i = 0; i < Pairs; ++i) totals_[i] = merge(totals_[i], total_factors, sums[i], span_factors);
  }

  __device__ __forceinline__ void apply_gate(int r, Floats gates) {
    float2 own[Pairs];
    load_pairs(gates, own);
#pragma unroll
    for (int i = 0; i < Pairs; ++i) {
      float &first = r ? totals_[i].z : totals_[i].x, &second = r ? totals_[i].w : totals_[i].y;
      first = gated(first, own[i].x);
      second = gated(second, own[i].y);
    }
  }

  // Whether any of the row's totals, over the lane's quad, is not finite.
  __device__ __forceinline__ bool is_spoiled(int r) const {
    float2 probes = {};  // zero times a number is NaN only if that is not finite
#pragma unroll
    for (int i = 0; i < Pairs; ++i)
      probes = {fmaf(0, pair(r, i).x, probes.x), fmaf(0, pair(r, i).y, probes.y)};
    return isnan(sum_over_lanes(probes.x + probes.y, 4));
  }

  __device__ __forceinline__ float denominator(int r, float sink) const {
    return with_sink(r ? row_sums_.z : row_sums_.x, r ? row_max_.y : row_max_.x, sink);
  }

  // By the whole warp. A quad writes whole sectors of 32 bytes, if its row `exists`.
  __device__ __forceinline__ void store(int r, bool exists, Floats to, float factor) const {
    const auto output = [&](int i) {
      return float2{to_output(pair(r, i).x, factor), to_output(pair(r, i).y, factor)};
    };
    if (to.dtype == Dtype::kF32) {
      float2* const own = static_cast<float2*>(to.data) + threadIdx.x % 4;
#pragma unroll
      for (int i = 0; i < Pairs; ++i) ptx::store_if(exists, own + 4 * i, output(i));
      return;
    }
    uint4* const own = static_cast<uint4*>(to.data) + threadIdx.x % 4;
#pragma unroll
    for (int first = 0; first < Pairs; first += 4) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = round_pair(output(first + i).x, output(first + i).y, to.dtype);
      transpose_in_quad(words);
      if (exists) own[first] = {words[0], words[1], words[2], words[3]};
    }
  }

 private:
  __device__ float2 pair(int r, int i) const {
    return r ? float2{totals_[i].z, totals_[i].w} : float2{totals_[i].x, totals_[i].y};
  }

  // One branch on the dtype serves all the loads, so that they overlap.
  static __device__ __forceinline__ void load_pairs(Floats row, float2 (&pairs)[Pairs]) {
    const int lane = threadIdx.x % 4;
    if (row.dtype == Dtype::kF32) {
#pragma unroll
      for (int i = 0; i < Pairs; ++i) pairs[i] = static_cast<const float2*>(row.data)[4 * i + lane];
      return;
    }
#pragma unroll
    for (int i = 0; i < Pairs; ++i) {
      const uint32_t halves = static_cast<const uint32_t*>(row.data)[4 * i + lane];
      pairs[i] = {widen_one(halves & 0xFFFF, row.dtype), widen_one(halves >> 16, row.dtype)};
    }
  }

  FragC totals_[Pairs] = {}, row_sums_ = {};
  float2 row_max_ = {kNoMax, kNoMax};
};

}  // namespace jax_nvfp4::hopper_prefill
