#include <algorithm>

#include "rowwise/norm.cuh"

namespace jax_nvfp4 {
namespace {

constexpr int kMostWarps = 16, kMostGeneralWarps = 32;

// A CTA per row. It takes what a matmul's norm has: gains, no residual or scale, `normalized_dtype`, and
// aligned rows.
__global__ void rms_norm_kernel(Pdl pdl, const RmsNormParams p) {
  extern __shared__ float piece_sums[];
  trigger_next_kernel(pdl);
  const int64_t first = int64_t{blockIdx.x} * p.k;
  uint4* const out = static_cast<uint4*>(p.out.data) + first / 8;
  const auto destination = [&](int feature) { return feature < p.k ? out + feature / 8 : nullptr; };
  normalize_row(p.x.from(first), p.norm, p.k, piece_sums, threadIdx.x / 32, blockDim.x / 32, destination,
                [] { __syncthreads(); });
  flush_writes(pdl);
}

// A lane's eight features of an array, or zeros if that is absent. Rows that are not `Aligned` to eight
// features go element by element. Otherwise nothing waits for the load until `widened`.
template <bool Aligned>
class Fetched {
 public:
  __device__ __forceinline__ Fetched(Floats array, int first, int k) {
    const int end = array ? k : 0;
    if constexpr (Aligned) {
      raw_ = FeatureBits(array, first, end);
      dtype_ = array.dtype;
    } else {
      const auto at = [&](int i) {
        return first + i < end ? bit_cast<uint32_t>(load_one(array, first + i)) : 0;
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

// The same sums for any other call. Each warp keeps its first piece in registers, and reads any others twice.
// A residual stream is `AllFloat32`. Its kernel has no branches on types, each of which misses the
// instruction cache.
template <bool Aligned, bool AllFloat32 = false>
__global__ void __launch_bounds__(32 * kMostGeneralWarps)
    general_rms_norm_kernel(Pdl pdl, const RmsNormParams p) {
  extern __shared__ float piece_sums[];
  trigger_next_kernel(pdl);
  const int64_t first = int64_t{blockIdx.x} * p.k;
  const auto row = [&](Floats array) {
    return Floats{array.data, AllFloat32 ? Dtype::kF32 : array.dtype}.from(first);
  };
  const Floats x = row(p.x), residual = row(p.residual), out = row(p.out);
  const int pieces = ceil_div(p.k, kNormPiece);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const auto feature = [&](int piece) { return piece * kNormPiece + 8 * lane; };
  const auto fetch = [&](Floats array, int piece) { return Fetched<Aligned>(array, feature(piece), p.k); };
  const Features own_gains = fetch(p.norm.gain, warp).widened();
  const float scale = p.scale ? load_one(p.scale, 0) : 1;
  wait_for_previous_kernel();

  // Each piece's sum of squares.
  const Fetched<Aligned> own_x = fetch(x, warp), own_residual = fetch(residual, warp);
  const auto add_up = [&](int piece, const Features& inputs) {
    const float sum = sum_over_lanes(inputs.squares());
    if (lane == 0) piece_sums[piece] = sum;
  };
  add_up(warp, own_x.widened());
#pragma unroll 1
  for (int piece = warp + warps; piece < pieces; piece += warps) add_up(piece, fetch(x, piece).widened());
  __syncthreads();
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
  flush_writes(pdl);
}

}  // namespace

void rms_norm(Queue& queue, int rows, const RmsNormParams& p) {
  if (rows == 0) return;
  const int pieces = ceil_div(p.k, kNormPiece);
  const auto launch = [&](auto kernel, int warps) {
    queue.add("rms_norm", kernel,
              {.grid = dim3(rows), .block = dim3(32 * warps), .shared_bytes = pieces * int{sizeof(float)}},
              p);
  };
  const bool is_aligned = p.k % 8 == 0;
  if (is_aligned && p.norm.gain && !p.residual && !p.scale && p.out.dtype == normalized_dtype(p.x.dtype)) {
    launch(rms_norm_kernel, std::min(ceil_div(pieces, kHeldPieces), kMostWarps));
  } else if (is_aligned && p.x.dtype == Dtype::kF32 && p.out.dtype == Dtype::kF32) {
    launch(general_rms_norm_kernel<true, true>, std::min(pieces, kMostGeneralWarps));
  } else {
    launch(is_aligned ? general_rms_norm_kernel<true> : general_rms_norm_kernel<false>,
           std::min(pieces, kMostGeneralWarps));
  }
}

}  // namespace jax_nvfp4
