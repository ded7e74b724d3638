// Picks the attention kernels for a call.
#include <numeric>

#include "attention/decode.cuh"
#include "attention/hopper/prefill.h"
#include "attention/parts.cuh"
#include "attention/prefill.cuh"

namespace jax_nvfp4 {
namespace {

// After a kernel in which `Shares` CTAs share a head's features.
template <int HeadDim, int Shares>
void launch_spread_nan(Queue& queue, const AttentionParams& p) {
  static_assert(Shares <= 2);
  if constexpr (Shares > 1) {
    constexpr int kThreads = 128;
    const int64_t heads = int64_t{p.sequences} * p.queries * p.kv_heads.value * p.group.value;
    queue.add("attention_spread_nan", spread_nan_kernel<HeadDim>,
              {.grid = dim3(ceil_div(heads, kThreads)), .block = dim3(kThreads)}, p);
  }
}

template <class Layout>
void launch_prefill(Queue& queue, const AttentionParams& p) {
  using Memory = PrefillMemory<Layout>;
  constexpr int kShares = ceil_div(Layout::kSlices, kPrefillSlices);
  const int sequence_heads = p.sequences * p.kv_heads.value, rows = p.queries * p.group.value;
  queue.add("attention_prefill", prefill_kernel<Layout>,
            {.grid = dim3(sequence_heads * ceil_div(rows, Memory::kRows), kShares),
             .block = dim3(32 * Memory::kWarps),
             .shared_bytes = sizeof(Memory)},
            p);
  launch_spread_nan<Layout::kHeadDim, kShares>(queue, p);
}

template <class Layout>
void launch_parts(Queue& queue, const AttentionParams& p, int spans_at_once) {
  static_assert(sizeof(PartsMemory<Layout>) <= 99 * 1024, "what every GPU gives a CTA");
  const int row_tiles = ceil_div(p.queries * p.group.value, kWarpRows);
  queue.add("attention_parts", parts_kernel<Layout>,
            {.grid = dim3(p.sequences * p.kv_heads.value * row_tiles, spans_at_once),
             .block = dim3(32 * Layout::kParts),
             .shared_bytes = sizeof(PartsMemory<Layout>)},
            p);
}

// With heads of 256, an SM has room for only two to five of `stream_kernel`'s warps, which are too few to
// hide their latencies. It has room for two or three of `span_kernel`'s teams, with up to 64 KB in flight
// each.
template <class Layout>
constexpr bool kStreams = Layout::kHeadDim <= 128;

// Spans for each SM. With more, `stream_kernel` is faster.
constexpr int kMostSpansForTeams = 6;

template <class Layout>
void launch_stream(Queue& queue, const AttentionParams& p, dim3 grid) {
  const int warps = std::gcd(p.kv_heads.value, kMostStreamWarps);
  grid.x /= warps;
  queue.add(
      "attention_stream", stream_kernel<Layout>,
      {.grid = grid, .block = dim3(32 * warps), .shared_bytes = warps * int{sizeof(StreamMemory<Layout>)}},
      p);
}

template <class Layout>
void launch_teams(Queue& queue, const AttentionParams& p, dim3 grid) {
  constexpr int kTeamBytes = sizeof(SpanMemory<Layout>);
  const Gpu& gpu = queue.gpu;
  const int per_turn = grid.x * grid.z, most_teams = std::min(kMostSpanTeams, gpu.shared_bytes / kTeamBytes);
  const int turns_in_wave = std::min<int>(grid.y, most_teams * gpu.sms / per_turn);

  // CTAs that start early would crowd onto the SMs that the kernel before leaves idle, and an SM reads only
  // so fast. So where one wave has room for most of the items, each SM gets one CTA, with its share as teams.
  const bool spreads = queue.next_starts_early() && 2 * turns_in_wave > grid.y;
  const int turns = spreads ? turns_in_wave : grid.y, items = per_turn * turns;
  const int ctas = spreads ? std::min(items, gpu.sms) : items, teams = ceil_div(items, ctas);
  // Asking for half of an SM's shared memory keeps a second CTA off it.
  const int shared_bytes = std::max(teams * kTeamBytes, spreads ? gpu.shared_bytes / 2 : 0);
  queue.add("attention_span", span_kernel<Layout>,
            {.grid = dim3(ctas), .block = dim3(32 * kSpanWarps, teams), .shared_bytes = shared_bytes}, p,
            SpanItemGrid{Divisor::of(grid.x), Divisor::of(turns), items});
}

// A round's partial results. The merge always follows, so this kernel is never a call's last, and need not
// flush its writes.
template <class Layout>
void launch_spans(Queue& queue, const AttentionParams& p) {
  const int sequence_heads = p.sequences * p.kv_heads.value;
  const int row_tiles = ceil_div(p.queries * p.group.value, kWarpRows);

  // A table may be far wider than any sequence is long, and even a CTA with nothing to do takes time. So past
  // about 16 CTAs for each SM, they take turns at the spans.
  const int64_t ctas_per_span = int64_t{sequence_heads} * row_tiles;
  const int spans_at_once =
      std::min<int64_t>(p.spans, std::max<int64_t>(8, 16 * queue.gpu.sms / ctas_per_span));
  if constexpr (Layout::kParts > 1) {
    launch_parts<Layout>(queue, p, spans_at_once);
  } else {
    const dim3 grid(sequence_heads, spans_at_once, row_tiles);
    if constexpr (kStreams<Layout>) {
      const bool are_many = ctas_per_span * spans_at_once > kMostSpansForTeams * queue.gpu.sms;
      if (are_many) return launch_stream<Layout>(queue, p, grid);
    }
    launch_teams<Layout>(queue, p, grid);
  }
}

// With few heads, latency counts: a thread takes one feature, and loads many spans at once. With many, the
// instructions do, and it takes several features.
template <int HeadDim>
void launch_merge(Queue& queue, const AttentionParams& p) {
  constexpr int kWidth = std::min(4, HeadDim / 32);
  const int heads = p.sequences * p.queries * p.kv_heads.value * p.group.value;
  const bool are_many = int64_t{heads} * HeadDim > 512 * queue.gpu.sms;
  const auto for_few = p.spans <= 8 ? merge_kernel<HeadDim, 8, 1> : merge_kernel<HeadDim, 32, 1>;
  queue.add("attention_merge", are_many ? merge_kernel<HeadDim, 8, kWidth> : for_few,
            {.grid = dim3(heads), .block = dim3(are_many ? HeadDim / kWidth : HeadDim)}, p);
}

template <class Layout>
void launch_decode(Queue& queue, AttentionParams p) {
  const int all_spans = p.spans;
  if (p.slots < all_spans) p.spans = p.slots - 1;
  for (p.spans_before = 0; p.spans_before < all_spans; p.spans_before += p.spans) {
    launch_spans<Layout>(queue, p);
    launch_merge<Layout::kHeadDim>(queue, p);
  }
}

template <class Layout>
void launch_for_layout(Queue& queue, const AttentionParams& p) {
  if (p.partials) {
    launch_decode<Layout>(queue, p);
  } else if (hopper_prefill::suits(queue.gpu, p)) {
    hopper_prefill::launch(queue, p);
    launch_spread_nan<Layout::kHeadDim, hopper_prefill::shares(Layout::kHeadDim)>(queue, p);
  } else if constexpr (Layout::kParts > 1) {
    launch_parts<Layout>(queue, p, /*spans_at_once=*/1);
  } else {
    launch_prefill<Layout>(queue, p);
  }
}

}  // namespace

AttentionParams completed(AttentionParams p) {
  p.spans = most_spans(p.head_dim, bytes_of(p.k.dtype), p.table_width << p.page_shift, p.window);
  p.spans_before = 0;
  p.logit_cap = p.soft_cap * kLog2E;
  p.inverse_logit_cap = p.soft_cap > 0 ? 1 / p.logit_cap : 0;
  return p;
}

void paged_attention(Queue& queue, AttentionParams p) {
  if (p.sequences == 0 || p.queries == 0) return;
  with_layout(p, [&]<class Layout>() { launch_for_layout<Layout>(queue, completed(p)); });
}

}  // namespace jax_nvfp4
