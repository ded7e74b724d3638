// RMSNorm of a row, with the same bits from any number of warps: inside a matmul kernel, or before it.
//
// The row is cut into *pieces* of 256 features, eight for each lane. One warp sums a piece's squares, and the
// pieces' sums are added in an order that depends on their number alone.
#pragma once

#include "device/arrays.cuh"
#include "device/team.cuh"
#include "geometry.h"
#include "rowwise/norm.h"

namespace jax_nvfp4 {

// Each warp keeps this many of its pieces in registers. It reads any others a second time.
constexpr int kHeldPieces = 2;

// A lane's eight features of a piece, as they lie in memory. Those past the row's end are zeros.
struct FeatureBits {
  uint4 bits[2] = {};

  FeatureBits() = default;
  template <class Reader = PlainReader>
  __device__ __forceinline__ FeatureBits(Floats array, int first, int k, Reader&& reader = {}) {
    if (first < k) {
      bits[0] = reader.four(array, first);
      bits[1] = reader.four(array, first + 4);
    }
  }
};

struct Features {
  float4 values[2];

  Features() = default;
  __device__ __forceinline__ Features(const FeatureBits& raw, Dtype dtype)
      : values{widen_four(raw.bits[0], dtype), widen_four(raw.bits[1], dtype)} {}

  __device__ float squares() const { return __fadd_rn(add_squares(0, values[0]), add_squares(0, values[1])); }
};

// A whole warp calls this, once every piece has its sum.
__device__ __forceinline__ float inverse_rms_of(const float* piece_sums, int pieces, const Norm& norm) {
  const int lane = threadIdx.x % 32;
  float sum = lane < pieces ? piece_sums[lane] : 0;
#pragma unroll 1
  for (int piece = 32 + lane; piece < pieces; piece += 32) sum = __fadd_rn(sum, piece_sums[piece]);
  return ptx::rsqrt(fmaf(sum_over_lanes(sum), norm.inverse_features, norm.eps));
}

// All of `warps` warps call this. They read `x` as `team` does, and meet once in `sync`. `piece_sums` is
// shared memory, with a float for each piece. `destination(feature)` is where that feature and the next seven
// go, or null. `HoldsAll` promises that no warp has more than `Held` pieces.
template <int Held = kHeldPieces, bool HoldsAll = false, class Destination, class Team, class Sync>
__device__ __forceinline__ void normalize_row(Floats x, const Norm& norm, int k, float* piece_sums, int warp,
                                              int warps, Destination destination, Team team, Sync sync) {
  const int pieces = ceil_div(k, kNormPiece), lane = threadIdx.x % 32;
  const auto feature = [&](int piece) { return piece * kNormPiece + 8 * lane; };
  const auto read = [&](Floats array, int piece) {
    return Features(FeatureBits(array, feature(piece), k), array.dtype);
  };
  FeatureBits raw_gains[Held], raw[Held];
  Features inputs[Held], gains[Held];
  uint4* destinations[Held];

  // While the kernel before still runs: the gains and the addresses.
#pragma unroll
  for (int i = 0; i < Held; ++i) raw_gains[i] = FeatureBits(norm.gain, feature(warp + i * warps), k);
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    destinations[i] = destination(feature(warp + i * warps));
    if constexpr (!HoldsAll) gains[i] = Features(raw_gains[i], norm.gain.dtype);
  }

  // Each piece's sum of squares. The loops are apart so that the pieces' loads and shuffles overlap.
  team.read_operands([&](auto&& reader) {
#pragma unroll
    for (int i = 0; i < Held; ++i) raw[i] = FeatureBits(x, feature(warp + i * warps), k, reader);
  });
#pragma unroll
  for (int i = 0; i < Held; ++i) inputs[i] = Features(raw[i], x.dtype);
  float squares[Held];
#pragma unroll
  for (int i = 0; i < Held; ++i) squares[i] = sum_over_lanes(inputs[i].squares());
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    if (lane == 0 && warp + i * warps < pieces) piece_sums[warp + i * warps] = squares[i];
  }
#pragma unroll 1
  for (int piece = warp + Held * warps; piece < pieces && !HoldsAll; piece += warps) {
    const float sum = sum_over_lanes(read(x, piece).squares());
    if (lane == 0) piece_sums[piece] = sum;
  }
  if constexpr (HoldsAll) {  // its wait is so short that these loads should overlap those of `x`
#pragma unroll
    for (int i = 0; i < Held; ++i) gains[i] = Features(raw_gains[i], norm.gain.dtype);
  }
  sync();

  // Every warp adds up all the pieces, which saves a second meeting.
  const float inverse_rms = inverse_rms_of(piece_sums, pieces, norm);

  // Scale, round and store.
  const auto write = [&](uint4* to, const Features& input, const Features& gain) {
    const float4 low = times(times(input.values[0], inverse_rms), gain.values[0]);
    const float4 high = times(times(input.values[1], inverse_rms), gain.values[1]);
    const Dtype dtype = normalized_dtype(x.dtype);
    if (to) {
      *to = {round_pair(low.x, low.y, dtype), round_pair(low.z, low.w, dtype),
             round_pair(high.x, high.y, dtype), round_pair(high.z, high.w, dtype)};
    }
  };
#pragma unroll
  for (int i = 0; i < Held; ++i) write(destinations[i], inputs[i], gains[i]);
#pragma unroll 1
  for (int piece = warp + Held * warps; piece < pieces && !HoldsAll; piece += warps) {
    write(destination(feature(piece)), read(x, piece), read(norm.gain, piece));
  }
}

}  // namespace jax_nvfp4
