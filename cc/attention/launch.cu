// Picks the attention kernels for a call.
#include "attention/decode.cuh"
#include "attention/prefill.cuh"

namespace jax_nvfp4 {
namespace {

template <class Layout>
void launch_prefill(Queue& queue, const AttentionParams& p) {
  using Memory = PrefillMemory<Layout>;
  constexpr int kShares = ceil_div(Layout::kSlices, kPrefillSlices), kSpreadThreads = 128;
  const int sequence_heads = p.sequences * p.kv_heads.value, rows = p.queries * p.group.value;
  queue.add("attention_prefill", prefill_kernel<Layout>,
            {.grid = dim3(sequence_heads * ceil_div(rows, Memory::kRows), kShares),
             .block = dim3(32 * Memory::kWarps),
             .shared_bytes = sizeof(Memory)},
            p);
  if constexpr (kShares > 1) {
    const int ctas = ceil_div(int64_t{sequence_heads} * rows, kSpreadThreads);
    queue.add("attention_spread_nan", spread_nan_kernel<Layout::kHeadDim>,
              {.grid = dim3(ctas), .block = dim3(kSpreadThreads)}, p);
  }
}

// The merge always follows, so the first kernel is never a call's last, and need not flush its writes.
template <class Layout>
void launch_decode(Queue& queue, const AttentionParams& p) {
  constexpr int kHeadDim = Layout::kHeadDim;
  const int sequence_heads = p.sequences * p.kv_heads.value, rows = p.queries * p.group.value;
  const int row_tiles = ceil_div(rows, kWarpRows);

  // A table may be far wider than any sequence is long, and even a CTA with nothing to do takes time. So past
  // about 16 CTAs for each SM, they take turns at the spans.
  const int64_t ctas_per_span = int64_t{sequence_heads} * row_tiles;
  const int spans_at_once =
      std::min<int64_t>(p.spans, std::max<int64_t>(8, 16 * queue.gpu.sms / ctas_per_span));
  const dim3 grid(sequence_heads, spans_at_once, row_tiles);
  const bool fits_one_wave = ctas_per_span * spans_at_once <= 3 * queue.gpu.sms;
  if (fits_one_wave) {
    queue.add("attention_span", span_kernel<Layout>,
              {.grid = grid, .block = dim3(32 * kSpanWarps), .shared_bytes = sizeof(SpanMemory<Layout>)}, p);
  } else {
    queue.add("attention_stream", stream_kernel<Layout>,
              {.grid = grid, .block = dim3(32), .shared_bytes = sizeof(StreamMemory<Layout>)}, p);
  }
  queue.add("attention_merge", p.spans <= 8 ? merge_kernel<kHeadDim, 8> : merge_kernel<kHeadDim, 32>,
            {.grid = dim3(sequence_heads * rows), .block = dim3(kHeadDim)}, p);
}

template <class Layout>
void launch_for_layout(Queue& queue, const AttentionParams& p) {
  (p.partials ? launch_decode<Layout> : launch_prefill<Layout>)(queue, p);
}

template <int HeadDim>
void launch_for_head(Queue& queue, const AttentionParams& p) {
  if (p.k.dtype == Dtype::kE4M3) return launch_for_layout<CacheLayout<HeadDim, Dtype::kE4M3>>(queue, p);
  if (p.k.dtype == Dtype::kF16) return launch_for_layout<CacheLayout<HeadDim, Dtype::kF16>>(queue, p);
  launch_for_layout<CacheLayout<HeadDim, Dtype::kBf16>>(queue, p);
}

}  // namespace

void paged_attention(Queue& queue, const AttentionParams& p) {
  if (p.sequences == 0 || p.queries == 0) return;
  if (p.head_dim == 64) return launch_for_head<64>(queue, p);
  if (p.head_dim == 128) return launch_for_head<128>(queue, p);
  launch_for_head<256>(queue, p);
}

}  // namespace jax_nvfp4
