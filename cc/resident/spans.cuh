// The consumers' side of attention's spans. Two teams take turns at the CTA's items.
#pragma once

#include "matmul/heads.cuh"
#include "resident/polling.cuh"
#include "resident/span_items.cuh"

namespace jax_nvfp4::resident {

template <class Layout>
struct SpanWorkspace {
  SpanScratch<Layout> scratch;
  // The rows' queries, in the type in which `fused_qkv` stores them.
  alignas(16) uint8_t queries[Layout::kParts == 1 ? kWarpRows * Layout::kHeadDim * sizeof(float) : 16];
};

// What a `HeadsStage` would have stored for this item: the rows' queries, and the keys and values of any new
// tokens. The producers fetched those before they were written, so they are replaced here.
template <class Layout>
__device__ __forceinline__ void make_heads(const HeadsStage& s, const Rows& rows, const SpanOrder& order,
                                           Floats queries, uint32_t keys, uint32_t values,
                                           Team<kSpanTeam> team) {
  constexpr int kSlices = Layout::kHeadDim / 8, kElementBytes = Layout::kTokenBytes / Layout::kHeadDim;
  const AttentionParams& p = rows.p;
  const int heads = rows.count + 2 * order.new_count;
#pragma unroll 1
  for (int own = team.thread() / kSlices; ptx::uniform(own) < heads; own += kSpanTeam / kSlices) {
    // Whole warps go round, so lanes past the last head repeat it, and store nothing.
    const int head = min(own, heads - 1), past_queries = max(head - rows.count, 0);
    const bool is_query = head < rows.count;
    const SpanOrder::NewToken token = order.new_tokens[past_queries / 2];
    const int row = is_query ? rows.query(head) : token.row;
    const int first_output =
        is_query ? (rows.kv_head * p.group.value + p.group.remainder(rows.first + head)) * Layout::kHeadDim
                 : s.heads.first_output[kKey + past_queries % 2] + rows.kv_head * Layout::kHeadDim;
    const HeadSlice slice(s.heads, first_output / 8 + lane() % kSlices, s.angles);
    const HeadSlice::Row operands[] = {slice.fetch(row, true)};
    float4 features[1][2];
    read_projected(s.from, slice, row, features[0], team);
    slice.transform(operands, features, [](float squares) { return squares; });
    if (own >= heads) continue;

    if (is_query) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        store_four(queries, head * Layout::kHeadDim + slice.feature(half), features[0][half]);
      continue;
    }
#pragma unroll 1
    for (uint32_t runs = token.runs; runs; runs &= runs - 1) {
      const int in_span = (__ffs(runs) - 1) * kPageRun + token.in_run;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t byte = slice.feature(half) * kElementBytes;
        const uint32_t to =
            (past_queries % 2 ? values : keys) + Layout::offset(in_span, byte / 16) + byte % 16;
        store_four({ptx::shared_pointer(to), Layout::kDtype}, 0, features[0][half]);
      }
    }
  }
}

// `entry` is the item's first.
template <class Layout>
static __device__ __noinline__ void attend(int index, uint32_t entry) {
  using Span = SharedSpan<Layout>;
  const Stage& stage = stage_at(index);
  const AttentionParams& p = stage.spans.p;
  const Team<kSpanTeam> team(stage);
  auto& [scratch, own_queries] = (&ptx::shared_as<SpanWorkspace<Layout>>(workspace()))[team.index()];
  uint32_t keys, values;
  const auto receive = [&] {
    keys = wait_for_entry(entry);
    values = wait_for_entry(entry + 1);
    entry += 2;
  };
  receive();
  const SpanOrder& order = ptx::shared_as<SpanOrder>(keys + Span::kLoadBytes);
  const Rows rows(p, order.sequence_head, order.first_row, kWarpRows);

  SpanQueries<Layout> queries;
  if (Layout::kParts == 1 && stage.spans.makes_heads) {
    const Floats made = {own_queries, p.q.dtype};
    if constexpr (Layout::kParts == 1)
      make_heads<Layout>(stage_at(index + 1).heads, rows, order, made, keys, values, team);
    team.sync();
    queries.fetch(rows, team.thread(), made);
  } else {
    team.wait_for_operands();
    queries.fetch(rows, team.thread());
  }
  queries.write(rows, team.thread(), order.logit_scale, scratch);

  const Range seen[] = {order.seen[lane() / 4], order.seen[lane() / 4 + 8]}, wanted = order.wanted;
  const bool is_one_query = order.is_one_query;
  const int span = order.span;
  Span sums(threadIdx.y % kSpanWarps);
#pragma unroll 1
  for (int start = span * Layout::kSpan;;) {
#pragma unroll 2
    for (int at = 16 * team.thread(); at < Span::kLoadBytes && !is_one_query; at += 16 * kSpanTeam) {
      move_nan_to_key<Layout>(keys + at, values + at);
    }
    team.sync();
    sums.add(p, scratch, keys, values, seen, start, is_one_query && wanted.covers(start, Span::kLoad), team,
             [] {});
    release_before(entry);
    start += Span::kLoad;
    if (Layout::kParts == 1 || start % Layout::kSpan == 0) break;
    receive();
  }
  sums.write(rows, seen, span);
}

// The warp's `next_entry` is that of the first item that is left.
template <class Layout>
__device__ __forceinline__ void run_spans() {
  const Progress& at = own_progress();
  const auto skip = [&](int entries, int items) {
    release_before(next_entry(threadIdx.y) + entries);
    set_progress(&Progress::items_left, at.items_left - items);
  };
  set_progress(&Progress::items_left, wait_for_entry(next_entry(threadIdx.y)));
  skip(1, 0);
  if (threadIdx.y >= kSpanWarps && at.items_left > 0) skip(kItemEntries<Layout>, 1);
#pragma unroll 1
  while (at.items_left > 0) {
    attend<Layout>(at.stage, next_entry(threadIdx.y));
    at.items_left > 1 ? skip(kItemEntries<Layout>, 2) : skip(0, 1);
  }
}

}  // namespace jax_nvfp4::resident
