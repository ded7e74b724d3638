// RMSNorm of a row, with the same bits from any number of warps: inside the matmul kernel or before it.
#pragma once

#include "arrays.cuh"
#include "plan.h"
#include "ptx.cuh"

namespace jax_nvfp4 {

// A lane's eight features of a piece. Those past the row's end are zeros.
struct Features {
  uint4 bits[2] = {};

  Features() = default;
  __device__ __forceinline__ Features(Floats array, int at, int k) {
    if (at < k) bits[0] = fetch_four(array, at), bits[1] = fetch_four(array, at + 4);
  }
};

struct WideFeatures {
  float4 values[2];

  WideFeatures() = default;
  __device__ __forceinline__ WideFeatures(const Features& features, Dtype dtype) {
    values[0] = widen_four(features.bits[0], dtype), values[1] = widen_four(features.bits[1], dtype);
  }

  __device__ float squares() const { return __fadd_rn(add_squares(0, values[0]), add_squares(0, values[1])); }
};

// The warps share out the row's pieces, and `sync` them once. `place(at)` is where eight features go, or
// null. Each warp prepares its first `Held` pieces while the kernel before is still running, and reads them
// only once.
template <int Held, class Place, class Sync>
__device__ __forceinline__ void normalize_row(Floats x, const Norm& norm, int k, float* sums, int warp,
                                              int warps, Place place, Sync sync) {
  const int pieces = ceil_div(k, kNormPiece), lane = threadIdx.x % 32;
  const auto feature = [&](int piece) { return piece * kNormPiece + 8 * lane; };
  const auto read = [&](Floats array, int piece) {
    return WideFeatures(Features(array, feature(piece), k), array.dtype);
  };
  Features bits[Held];
  WideFeatures inputs[Held], gains[Held];
  uint4* places[Held];
#pragma unroll
  for (int i = 0; i < Held; ++i) bits[i] = Features(norm.gain, feature(warp + i * warps), k);
#pragma unroll
  for (int i = 0; i < Held; ++i)
    places[i] = place(feature(warp + i * warps)), gains[i] = WideFeatures(bits[i], norm.gain.dtype);
  ptx::wait_for_previous_kernel();

#pragma unroll
  for (int i = 0; i < Held; ++i) bits[i] = Features(x, feature(warp + i * warps), k);
#pragma unroll
  for (int i = 0; i < Held; ++i) inputs[i] = WideFeatures(bits[i], x.dtype);
  float squares[Held];
#pragma unroll
  for (int i = 0; i < Held; ++i) squares[i] = sum_over_lanes(inputs[i].squares());
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    if (lane == 0 && warp + i * warps < pieces) sums[warp + i * warps] = squares[i];
  }
#pragma unroll 1
  for (int piece = warp + Held * warps; piece < pieces; piece += warps) {
    const float sum = sum_over_lanes(read(x, piece).squares());
    if (lane == 0) sums[piece] = sum;
  }
  sync();

  float sum = lane < pieces ? sums[lane] : 0;
#pragma unroll 1
  for (int piece = 32 + lane; piece < pieces; piece += 32) sum = __fadd_rn(sum, sums[piece]);
  const float factor = ptx::inverse_root(fmaf(sum_over_lanes(sum), norm.mean, norm.eps));
  const auto write = [&](uint4* to, const WideFeatures& input, const WideFeatures& gain) {
    const float4 low = times(times(input.values[0], factor), gain.values[0]),
                 high = times(times(input.values[1], factor), gain.values[1]);
    const Dtype dtype = normalized_dtype(x.dtype);
    if (to)
      *to = {round_pair(low.x, low.y, dtype), round_pair(low.z, low.w, dtype),
             round_pair(high.x, high.y, dtype), round_pair(high.z, high.w, dtype)};
  };
#pragma unroll
  for (int i = 0; i < Held; ++i) write(places[i], inputs[i], gains[i]);
#pragma unroll 1
  for (int piece = warp + Held * warps; piece < pieces; piece += warps)
    write(place(feature(piece)), read(x, piece), read(norm.gain, piece));
}

}  // namespace jax_nvfp4
