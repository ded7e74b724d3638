#include <algorithm>

#include "rowwise/norm.cuh"

namespace jax_nvfp4 {
namespace {

constexpr int kMostWarps = 16;

// A CTA per row.
__global__ void rms_norm_kernel(Pdl pdl, const RmsNormParams p) {
  extern __shared__ float piece_sums[];
  trigger_next_kernel(pdl);
  const int64_t first = int64_t{blockIdx.x} * p.k;
  uint4* const out = static_cast<uint4*>(p.out) + first / 8;
  const auto destination = [&](int feature) { return feature < p.k ? out + feature / 8 : nullptr; };
  normalize_row(p.x.from(first), p.norm, p.k, piece_sums, threadIdx.x / 32, blockDim.x / 32, destination,
                [] { __syncthreads(); });
  flush_writes(pdl);
}

}  // namespace

void rms_norm(Queue& queue, int rows, const RmsNormParams& p) {
  const int pieces = ceil_div(p.k, kNormPiece);
  const int warps = std::min(ceil_div(pieces, kHeldPieces), kMostWarps);
  queue.add("rms_norm", rms_norm_kernel,
            {.grid = dim3(rows), .block = dim3(32 * warps), .shared_bytes = pieces * int{sizeof(float)}}, p);
}

}  // namespace jax_nvfp4
