// `rms_norm` as an operation of its own: any types and length, a residual and a scale. The sums are those of
// `norm.cuh`.
#pragma once

#include "rowwise/norm.cuh"

namespace jax_nvfp4 {

// A lane's eight features of an array, or zeros if that is absent. Rows that are not `Aligned` to eight
// features go element by element. Otherwise nothing waits for the load until `widened`.
template <bool Aligned>
class Fetched {
 public:
  Fetched() = default;
  template <class Reader = PlainReader>
  __device__ __forceinline__ Fetched(Floats array, int first, int k, Reader&& reader = {}) {
    const int end = array ? k : 0;
    if constexpr (Aligned) {
      raw_ = FeatureBits(array, first, end, reader);
      dtype_ = array.dtype;
    } else {
      const auto at = [&](int i) {
        return first + i < end ? bit_cast<uint32_t>(widen_one(reader.one(array, first + i), array.dtype)) : 0;
      };
      raw_.bits[0] = {at(0), at(1), at(2), at(3)};
      raw_.bits[1] = {at(4), at(5), at(6), at(7)};
    }
  }

  __device__ __forceinline__ Features widened() const { return Features(raw_, dtype_); }

 private:
  FeatureBits raw_;
  Dtype dtype_ = Dtype::kF32;
};

// Each warp keeps its first piece in registers, and reads any others twice. A residual stream is
// `AllFloat32`. Its code has no branches on types, each of which misses the instruction cache.
template <bool Aligned, bool AllFloat32, class Team>
__device__ __forceinline__ void rms_norm_of_row(const RmsNormParams& p, int row_index, float* piece_sums,
                                                Team team) {
  const int64_t first = int64_t{row_index} * p.k;
  const auto row = [&](Floats array) {
    return Floats{array.data, AllFloat32 ? Dtype::kF32 : array.dtype}.from(first);
  };
  const Floats x = row(p.x), residual = row(p.residual), out = row(p.out);
  const int pieces = ceil_div(p.k, kNormPiece);
  const int lane = threadIdx.x % 32, warp = team.thread() / 32, warps = team.threads() / 32;
  const auto feature = [&](int piece) { return piece * kNormPiece + 8 * lane; };
  const auto fetch = [&](Floats array, int piece) { return Fetched<Aligned>(array, feature(piece), p.k); };
  const Features own_gains = fetch(p.norm.gain, warp).widened();
  const float scale = p.scale ? load_one(p.scale, 0) : 1;
  Fetched<Aligned> own_x, own_residual;
  team.read_operands([&](auto&& reader) {
    own_x = Fetched<Aligned>(x, feature(warp), p.k, reader);
    own_residual = Fetched<Aligned>(residual, feature(warp), p.k, reader);
  });
  if (pieces > warps) team.wait_for_operands();

  // Each piece's sum of squares.
  const auto add_up = [&](int piece, const Features& inputs) {
    const float sum = sum_over_lanes(inputs.squares());
    if (lane == 0 && piece < pieces) piece_sums[piece] = sum;
  };
  add_up(warp, own_x.widened());
#pragma unroll 1
  for (int piece = warp + warps; piece < pieces; piece += warps) add_up(piece, fetch(x, piece).widened());
  team.sync();
  const float inverse_rms = inverse_rms_of(piece_sums, pieces, p.norm);

  // Scale, add, round and store.
  const auto write = [&](int piece, const Features& inputs, const Features& gains, const Features& addends) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float4 four = times(inputs.values[half], inverse_rms);
      if (p.norm.gain) four = times(four, gains.values[half]);
      if (residual) four = add(four, addends.values[half]);
      four = times(four, scale);
      const int at = feature(piece) + 4 * half;
      if constexpr (Aligned) {
        if (at < p.k) store_four(out, at, four);
      } else {
        const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (at + i < p.k) store_one(out, at + i, values[i]);
        }
      }
    }
  };
  write(warp, own_x.widened(), own_gains, own_residual.widened());
#pragma unroll 1
  for (int piece = warp + warps; piece < pieces; piece += warps) {
    write(piece, fetch(x, piece).widened(), fetch(p.norm.gain, piece).widened(),
          fetch(residual, piece).widened());
  }
}

}  // namespace jax_nvfp4
