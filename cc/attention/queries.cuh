// Queries, from global memory to fragments of the A operand in shared memory: [term][slice][lane].
#pragma once

#include "attention/cache.cuh"

namespace jax_nvfp4 {

// What turns a product of the stored query and key into a logit in base 2.
__device__ __forceinline__ float logit_scale(const AttentionParams& p) {
  return __fmul_rn(__fmul_rn(kLog2E * p.softmax_scale, *p.k_scale), p.q_scale ? *p.q_scale : 1);
}

// A row is divided by a power of two that brings its `largest` magnitude to 2^10, well inside float16's
// range.
struct QueryScaling {
  float power, inverse;
};

// `exponent` has float32's bias of 127, and is clamped so that both the power and its inverse are normal.
__device__ __forceinline__ QueryScaling query_scaling(float largest) {
  const int exponent = min(max(bit_cast<int>(largest) >> 23, 32), 254) - 10;
  return {.power = bit_cast<float>(exponent << 23), .inverse = bit_cast<float>((254 - exponent) << 23)};
}

// One row, shared by `kLanes` adjacent lanes, which take four features at a time.
template <class Layout>
struct QueryRow {
  static constexpr int kLanes = std::min(Layout::kFeatures / 4, 32);
  static constexpr int kFetches = Layout::kFeatures / 4 / kLanes;
  uint4 bits[kFetches] = {};

  __device__ __forceinline__ void fetch(const Rows& rows, int row, int part = Layout::part()) {
    if (row >= rows.count) return;
#pragma unroll
    for (int i = 0; i < kFetches; ++i) {
      const int64_t at = rows.head(row) * Layout::kHeadDim + part * Layout::kFeatures +
                         4 * (threadIdx.x % kLanes + i * kLanes);
      bits[i] = four_of(rows.p.q, at);
    }
  }

  // From a copy of the row alone.
  __device__ __forceinline__ void fetch(Floats row) {
#pragma unroll
    for (int i = 0; i < kFetches; ++i) bits[i] = four_of(row, 4 * (threadIdx.x % kLanes + i * kLanes));
  }

  static __device__ __forceinline__ uint4 four_of(Floats q, int64_t at) {
    return q.dtype == Dtype::kE4M3 ? uint4{static_cast<const uint32_t*>(q.data)[at >> 2]} : fetch_four(q, at);
  }

  // Writes it as one of a warp's 16 rows, and returns what turns its products with stored keys into logits.
  __device__ __forceinline__ float write(Dtype dtype, float logit_scale, int row, uint32_t fragments) const {
    // The row's largest magnitude.
    float4 values[kFetches];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kFetches; ++i) {
      const float4 v = values[i] = dtype == Dtype::kE4M3
                                       ? widen_pairs<f16>(e4m3_to_f16(bits[i].x), e4m3_to_f16(bits[i].x, 1))
                                       : widen_four(bits[i], dtype);
      largest = fmaxf(fmaxf(largest, fmaxf(fabsf(v.x), fabsf(v.y))), fmaxf(fabsf(v.z), fabsf(v.w)));
    }
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(ptx::kAllLanes, largest, distance));
    }

    const auto [power, inverse] = query_scaling(largest);

    // Each pair of features goes to the lane and the register in which the MMA wants it.
#pragma unroll
    for (int i = 0; i < 2 * kFetches; ++i) {
      const float4 v = times(values[i / 2], inverse);
      const float2 two = i % 2 ? float2{v.z, v.w} : float2{v.x, v.y};
      const int pair = 2 * (threadIdx.x % kLanes + i / 2 * kLanes) + i % 2;  // in the row
      const int lane_in_quad = Layout::kFp8 ? pair / 2 % 4 : pair % 4;       // `Layout::feature` backwards
      const int second_pair = Layout::kFp8 ? pair % 2 : pair / 4 % 2;
      const uint32_t fragment = fragments + pair / 8 * kFragmentBytes + 16 * (row % 8 * 4 + lane_in_quad);
      uint32_t* const to = &ptx::shared_as<uint32_t>(fragment) + 2 * second_pair + row / 8 % 2;
      *to = round_to<typename Layout::Type>(two.x, two.y);
      if constexpr (Layout::kQueryTerms == 2)
        to[Layout::kQueryTermBytes / 4] = split_to_bf16(two.x, two.y).low;
    }
    return __fmul_rn(logit_scale, power);
  }
};

// A warp writes 16 rows from `first`, and their factors. It returns those of the lane's two rows. Rows that
// do not exist keep stale bytes, which reach no other row.
template <class Layout>
__device__ __forceinline__ float2 write_queries(const Rows& rows, int first, float scale, uint32_t fragments,
                                                float* factors) {
  constexpr int kLanes = QueryRow<Layout>::kLanes, kRowsAtOnce = 32 / kLanes, kLoadsInFlight = 4;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int row = 0; row < min(kWarpRows, rows.count - first); row += kLoadsInFlight * kRowsAtOnce) {
    QueryRow<Layout> inputs[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      inputs[i].fetch(rows, first + row + i * kRowsAtOnce + lane / kLanes);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int own = row + i * kRowsAtOnce + lane / kLanes;
      const float factor = inputs[i].write(rows.p.q.dtype, scale, own, fragments);
      if (lane % kLanes == 0) factors[own] = factor;
    }
  }
  __syncwarp();
  return {factors[lane / 4], factors[lane / 4 + 8]};
}

}  // namespace jax_nvfp4
