// RMSNorm of the activations, with the same bits from any number of warps: inside the matmul kernel or before
// it.
#pragma once

#include "arrays.cuh"
#include "plan.h"

namespace jax_nvfp4 {

// Eight adjacent elements, or zeros.
struct Eight {
  uint4 bits[2] = {};

  __device__ __forceinline__ void fetch(Floats array, int64_t first) {
    bits[0] = fetch_four(array, first), bits[1] = fetch_four(array, first + 4);
  }
};

// The first pass, which the warps share: `sums[row][piece]`, for `rows` rows of `x`.
__device__ __forceinline__ void sum_squares(Floats x, int rows, int k, float* sums, int warp, int warps) {
  constexpr int kInFlight = 2;
  const int pieces = ceil_div(k, kNormPiece), lane = threadIdx.x % 32;
#pragma unroll 1
  for (int piece = warp; piece < pieces; piece += kInFlight * warps) {
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      Eight inputs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = (piece + i * warps) * kNormPiece + 8 * lane;
        if (at < k) inputs[i].fetch(x, row * k + at);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float first = add_squares(0, widen_four(inputs[i].bits[0], x.dtype));
        const float sum = sum_over_lanes(add_squares(first, widen_four(inputs[i].bits[1], x.dtype)));
        if (lane == 0 && piece + i * warps < pieces) sums[row * pieces + piece + i * warps] = sum;
      }
    }
  }
}

// What a row is multiplied by. A whole warp calls this.
__device__ __forceinline__ float inverse_rms(const Norm& norm, int row, int k, const float* sums) {
  const int pieces = ceil_div(k, kNormPiece);
  float sum = 0;
#pragma unroll 1
  for (int piece = threadIdx.x % 32; piece < pieces; piece += 32)
    sum = __fadd_rn(sum, sums[row * pieces + piece]);
  return rsqrtf(fmaf(sum_over_lanes(sum), norm.mean, norm.eps));
}

// The second pass: features `at` to `at + 7` of a row, in `normalized_dtype`.
__device__ __forceinline__ uint4 normalize(Floats x, const Norm& norm, int row, int k, int at, float factor) {
  Eight inputs, gains;
  inputs.fetch(x, row * k + at), gains.fetch(norm.gain, at);
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float4 v =
        times(times(widen_four(inputs.bits[i], x.dtype), factor), widen_four(gains.bits[i], norm.gain.dtype));
    pairs[2 * i] = round_pair(v.x, v.y, normalized_dtype(x.dtype));
    pairs[2 * i + 1] = round_pair(v.z, v.w, normalized_dtype(x.dtype));
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

}  // namespace jax_nvfp4
