// Picks the instance of Hopper's prefill kernel for a call.
#include "attention/hopper/kernel.cuh"

namespace jax_nvfp4::hopper_prefill {
namespace {

template <int HeadDim>
void launch_for_head(Queue& queue, const AttentionParams& p) {
  if (p.k.dtype == Dtype::kE4M3) return launch_tiling<Tiling<HeadDim, Dtype::kE4M3>>(queue, p);
  if (p.k.dtype == Dtype::kF16) return launch_tiling<Tiling<HeadDim, Dtype::kF16>>(queue, p);
  const bool has_low_term = p.q.dtype == Dtype::kF16 || p.q.dtype == Dtype::kF32;
  if (has_low_term) return launch_tiling<Tiling<HeadDim, Dtype::kBf16, /*QueryTerms=*/2>>(queue, p);
  launch_tiling<Tiling<HeadDim, Dtype::kBf16>>(queue, p);
}

}  // namespace

// With no more rows than one consumer has, the portable kernels' smaller CTAs waste less.
bool suits(const Gpu& gpu, const AttentionParams& p) {
  return gpu.wgmma && gpu.shared_bytes >= kMostSharedBytes && p.queries * p.group.value > kConsumerRows;
}

void launch(Queue& queue, const AttentionParams& p) {
  if (p.head_dim == 64) return launch_for_head<64>(queue, p);
  if (p.head_dim == 128) return launch_for_head<128>(queue, p);
  if (p.head_dim == 256) return launch_for_head<256>(queue, p);
  launch_for_head<512>(queue, p);
}

}  // namespace jax_nvfp4::hopper_prefill
