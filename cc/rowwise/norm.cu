#include <algorithm>

#include "rowwise/norm.cuh"

namespace jax_nvfp4 {
namespace {

constexpr int kMostWarps = 16;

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

// The same sums for any other call, element by element.
__global__ void general_rms_norm_kernel(Pdl pdl, const RmsNormParams p) {
  extern __shared__ float piece_sums[];
  trigger_next_kernel(pdl);
  const float scale = p.scale ? load_one(p.scale, 0) : 1;
  wait_for_previous_kernel();
  const int64_t first = int64_t{blockIdx.x} * p.k;
  const Floats x = p.x.from(first), residual = p.residual.from(first);
  const int pieces = ceil_div(p.k, kNormPiece), lane = threadIdx.x % 32;

#pragma unroll 1
  for (int piece = threadIdx.x / 32; piece < pieces; piece += blockDim.x / 32) {
    const auto at = [&](int i) {
      const int feature = piece * kNormPiece + 8 * lane + i;
      const float value = load_one(x, min(feature, p.k - 1));
      return feature < p.k ? value : 0;
    };
    Features own;
    own.values[0] = {at(0), at(1), at(2), at(3)};
    own.values[1] = {at(4), at(5), at(6), at(7)};
    const float sum = sum_over_lanes(own.squares());
    if (lane == 0) piece_sums[piece] = sum;
  }
  __syncthreads();

  const float inverse_rms = inverse_rms_of(piece_sums, pieces, p.norm);
#pragma unroll 1
  for (int base = threadIdx.x; base < p.k; base += 8 * blockDim.x) {
    float values[8];  // all the loads come before the stores, so that they overlap
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int feature = min(base + i * blockDim.x, p.k - 1);
      values[i] = __fmul_rn(load_one(x, feature), inverse_rms);
      if (p.norm.gain) values[i] = __fmul_rn(values[i], load_one(p.norm.gain, feature));
      if (residual) values[i] = __fadd_rn(values[i], load_one(residual, feature));
      values[i] = __fmul_rn(values[i], scale);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (base + i * blockDim.x < p.k) store_one(p.out, first + base + i * blockDim.x, values[i]);
    }
  }
  flush_writes(pdl);
}

}  // namespace

void rms_norm(Queue& queue, int rows, const RmsNormParams& p) {
  if (rows == 0) return;
  const int pieces = ceil_div(p.k, kNormPiece);
  const bool is_usual =
      p.norm.gain && !p.residual && !p.scale && p.out.dtype == normalized_dtype(p.x.dtype) && p.k % 8 == 0;
  const int warps = std::min(ceil_div(pieces, is_usual ? kHeldPieces : 1), kMostWarps);
  queue.add("rms_norm", is_usual ? rms_norm_kernel : general_rms_norm_kernel,
            {.grid = dim3(rows), .block = dim3(32 * warps), .shared_bytes = pieces * int{sizeof(float)}}, p);
}

}  // namespace jax_nvfp4
