#include "attention/decode.cuh"
#include "attention/prefill.cuh"

namespace jax_nvfp4 {
namespace {

template <class Layout>
void launch(Queue& queue, const AttentionParams& p) {
  const int units = p.sequences * p.kv_heads.value, rows = p.queries * p.group.value;
  if (!p.partials) {
    using Memory = WalkMemory<Layout>;
    const dim3 grid(units * ceil_div(rows, Memory::kRows), ceil_div(Layout::kSlices, kWalkSlices));
    return queue.add(walk_kernel<Layout>, {grid, dim3(32 * Memory::kWarps), sizeof(Memory)}, p);
  }
  // A table may be far wider than any sequence is long, and even a CTA with nothing to do takes time.
  const int tiles = ceil_div(rows, kWarpRows);
  const int turns =
      std::min<int64_t>(p.spans, std::max<int64_t>(8, 16 * queue.gpu.sms / (int64_t{units} * tiles)));
  const dim3 grid(units, turns, tiles);
  if (int64_t{units} * turns * tiles <= 3 * queue.gpu.sms) {  // one wave
    queue.add(span_kernel<Layout>, {grid, dim3(32 * kSpanWarps), sizeof(SpanMemory<Layout>)}, p);
  } else {
    queue.add(stream_kernel<Layout>, {grid, dim3(32), sizeof(StreamMemory<Layout>)}, p);
  }
  constexpr int kHeadDim = Layout::kHeadDim;
  queue.add(p.spans <= 8 ? merge_kernel<kHeadDim, 8> : merge_kernel<kHeadDim, 32>,
            {dim3(units * rows), dim3(kHeadDim)}, p);
}

template <int HeadDim>
void launch(Queue& queue, const AttentionParams& p) {
  if (p.k.dtype == Dtype::kE4M3) return launch<CacheLayout<HeadDim, Dtype::kE4M3>>(queue, p);
  if (p.k.dtype == Dtype::kF16) return launch<CacheLayout<HeadDim, Dtype::kF16>>(queue, p);
  launch<CacheLayout<HeadDim, Dtype::kBf16>>(queue, p);
}

}  // namespace

void paged_attention(Queue& queue, const AttentionParams& p) {
  if (p.sequences == 0 || p.queries == 0) return;
  p.head_dim == 64 ? launch<64>(queue, p) : p.head_dim == 128 ? launch<128>(queue, p) : launch<256>(queue, p);
}

}  // namespace jax_nvfp4
