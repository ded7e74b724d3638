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

// With no more rows than one consumer has, the portable kernels' smaller CTAs waste less. A head in parts has
// its scores computed several times here, which pays only where there are rows for every SM.
bool suits(const Gpu& gpu, const AttentionParams& p) {
  const int64_t rows = int64_t{p.queries} * p.group.value, all_rows = rows * p.sequences * p.kv_heads.value;
  if (p.head_dim > kLongestWholeHead && all_rows < kConsumerRows * gpu.sms) return false;
  if (reinterpret_cast<uintptr_t>(p.out.data) % 16) return false;  // it stores 16 bytes at a time
  return gpu.wgmma && gpu.shared_bytes >= kMostSharedBytes && rows > kConsumerRows;
}

void launch(Queue& queue, const AttentionParams& p) {
  if (p.head_dim == 64) return launch_for_head<64>(queue, p);
  if (p.head_dim == 128) return launch_for_head<128>(queue, p);
  if (p.head_dim == 256) return launch_for_head<256>(queue, p);
  launch_for_head<512>(queue, p);
}

}  // namespace jax_nvfp4::hopper_prefill
