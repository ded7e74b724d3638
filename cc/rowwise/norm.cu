#include <algorithm>

#include "rowwise/general_norm.cuh"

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
                WholeCta{}, [] { __syncthreads(); });
  flush_writes(pdl);
}

// For any other call.
template <bool Aligned, bool AllFloat32 = false>
__global__ void __launch_bounds__(32 * kMostGeneralWarps)
    general_rms_norm_kernel(Pdl pdl, const RmsNormParams p) {
  extern __shared__ float piece_sums[];
  trigger_next_kernel(pdl);
  rms_norm_of_row<Aligned, AllFloat32>(p, blockIdx.x, piece_sums, WholeCta{});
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
