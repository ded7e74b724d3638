// Attention for few queries: one kernel writes each span's partial result, and that of `partials.cuh` merges
// them.
//
// With few spans, latency counts, and `span_kernel` puts eight warps on each, as in `span.cuh`. With many
// spans of short heads, that costs too many instructions, and `stream_kernel` gives each to one warp.
//
// Their *work items* are (sequences * kv_heads, turns at the spans, tiles of rows), the first going fastest.
#pragma once

#include "attention/span.cuh"

namespace jax_nvfp4 {

template <class Layout>
struct alignas(128) SpanMemory {
  uint8_t keys[SharedSpan<Layout>::kLoadBytes], values[SharedSpan<Layout>::kLoadBytes];
  SpanScratch<Layout> scratch;
};

constexpr int kMostSpanTeams = 3;  // on an SM

struct SpanItemGrid {
  Divisor sequence_heads, turns;
  int items;
};

// The eight warps that have the same `threadIdx.y`.
struct SpanTeam {
  __device__ void sync() const { ptx::sync_named(32 * kSpanWarps, 1 + threadIdx.y); }
};

// Launched with a block of (a team's threads, teams). Every CTA gets an item before any gets a second.
template <class Layout>
__global__ void __launch_bounds__(32 * kSpanWarps * kMostSpanTeams, 1)
    span_kernel(Pdl pdl, const __grid_constant__ AttentionParams p, const SpanItemGrid grid) {
  constexpr int kSpan = Layout::kSpan;
  static_assert(SharedSpan<Layout>::kLoad == kSpan);
  extern __shared__ __align__(128) uint8_t span_memory[];
  const SpanTeam team;
  auto& memory = reinterpret_cast<SpanMemory<Layout>*>(span_memory)[ptx::uniform(threadIdx.y)];
  const uint32_t keys = ptx::shared_address(memory.keys), values = ptx::shared_address(memory.values);
  const int lane = threadIdx.x % 32, warp = ptx::uniform(threadIdx.x / 32);
  trigger_next_kernel(pdl);

  const int item = blockIdx.x + ptx::uniform(threadIdx.y) * gridDim.x;
  if (item >= grid.items) return;
  const int of_head = grid.sequence_heads.quotient(item);
  const int turn = grid.turns.remainder(of_head), turns = grid.turns.value;

  // While the kernel before still runs: the first span's pages, and what the rows see.
  const Rows rows(p, grid.sequence_heads.remainder(item), grid.turns.quotient(of_head) * kWarpRows,
                  kWarpRows);
  TokenCopier<Layout, kSpan, 32 * kSpanWarps> copier;
  copier.look_up(rows, turn * kSpan);
  const float scale = logit_scale(p);
  const Range seen[] = {visible_in_round(p, rows.position(lane / 4), kSpan),
                        visible_in_round(p, rows.position(lane / 4 + 8), kSpan)};
  const Range wanted = seen_by_any(seen);
  const int first_span = first_own_span<Layout>(wanted, turn);
  if (first_span != turn) copier.look_up(rows, first_span * kSpan);  // the guess above was wrong
  const bool one_query = rows.are_one_query();
  wait_for_previous_kernel();

  bool is_first = true;
#pragma unroll 1
  for (int span = first_span; span * kSpan <= wanted.last; span += turns) {
    const int start = span * kSpan;

    // Load the span. The first time, the queries are fetched before it and converted while it arrives.
    SpanQueries<Layout> queries;
    if (is_first) queries.fetch(rows, threadIdx.x);
    if (!is_first) team.sync();  // the span before has been read
    copier.copy_keys(rows, start, wanted, keys);
    copier.copy_values(rows, start, wanted, values);
    if ((span + turns) * kSpan <= wanted.last) copier.look_up(rows, (span + turns) * kSpan);
    if (is_first) queries.write(rows, threadIdx.x, scale, memory.scratch);
    is_first = false;
    wait_for_keys(copier, one_query, keys, values);
    team.sync();

    SharedSpan<Layout> sums(warp);
    sums.add(p, memory.scratch, keys, values, seen, start, one_query && wanted.covers(start, kSpan), team,
             [] { ptx::cp_async_wait<0>(); });
    sums.write(rows, seen, span);
  }
}

// It holds one step. The next keys arrive while it multiplies the values, and the next values while it does
// the keys.
template <class Layout>
struct alignas(128) StreamMemory {
  uint8_t keys[Layout::kStep * Layout::kTokenBytes], values[Layout::kStep * Layout::kTokenBytes];
  uint8_t queries[Layout::kQueryBytes];
  float factors[kWarpRows];
};

constexpr int kMostStreamWarps = 2;  // in a CTA

// Launched with a warp per work item. A CTA's warps have adjacent KV heads of one sequence, and copy each
// token together, because memory is quicker with its heads in one run than one by one.
template <class Layout>
__global__ void __launch_bounds__(32 * kMostStreamWarps, 4)
    stream_kernel(Pdl pdl, const __grid_constant__ AttentionParams p) {
  constexpr int kStep = Layout::kStep, kSpan = Layout::kSpan, kPieces = Layout::kPieces;
  extern __shared__ __align__(128) uint8_t stream_memory[];
  auto* const of_warps = reinterpret_cast<StreamMemory<Layout>*>(stream_memory);
  const int lane = threadIdx.x % 32, warp = ptx::uniform(threadIdx.x / 32), warps = blockDim.x / 32;
  StreamMemory<Layout>& memory = of_warps[warp];
  const uint32_t keys = ptx::shared_address(memory.keys), values = ptx::shared_address(memory.values);
  const uint32_t queries = ptx::shared_address(memory.queries);
  const Rows rows(p, blockIdx.x * warps + warp, blockIdx.z * kWarpRows, kWarpRows);

  // A thread copies for the head of warp `served`, which need not be its own. Consecutive threads take a
  // head's pieces, then the next head's, and then further tokens. `warps` is a power of two.
  const int served = threadIdx.x / kPieces & (warps - 1);
  const Rows copied(p, blockIdx.x * warps + served, blockIdx.z * kWarpRows, kWarpRows);
  const uint32_t copied_keys = ptx::shared_address(of_warps[served].keys);
  const uint32_t copied_values = ptx::shared_address(of_warps[served].values);
  TokenCopier<Layout, kStep, 32> copier((threadIdx.x / kPieces >> (__ffs(warps) - 1)) * kPieces +
                                        lane % kPieces);

  // While the kernel before still runs: the first step's pages, and what the rows see.
  copier.look_up(copied, blockIdx.y * kSpan);
  const float scale = logit_scale(p);
  const Range seen[] = {visible_in_round(p, rows.position(lane / 4), kSpan),
                        visible_in_round(p, rows.position(lane / 4 + 8), kSpan)};
  const Range wanted = seen_by_any(seen);
  const bool one_query = rows.are_one_query();
  trigger_next_kernel(pdl);
  wait_for_previous_kernel();

  bool is_first = true;
  float2 factors = {};
#pragma unroll 1
  for (int span = first_own_span<Layout>(wanted); span * kSpan <= wanted.last; span += gridDim.y) {
    // Load the span's first step that any row sees.
    int start = max(span * kSpan, wanted.first / kStep * kStep);
    const int last = min(span * kSpan + kSpan - 1, wanted.last);
    if (start != blockIdx.y * kSpan) copier.look_up(copied, start);
    copier.copy_keys(copied, start, wanted, copied_keys);
    copier.copy_values(copied, start, wanted, copied_values);
    if (is_first) factors = write_queries<Layout>(rows, 0, scale, queries, memory.factors);
    is_first = false;

    SpanSums<Layout, Layout::kSlices> sums;
#pragma unroll 1
    for (; start <= last; start += kStep) {
      // The scores, after which the next keys may come. An empty group keeps the waits' counts the same.
      const int next = start + kStep;
      copier.look_up(copied, next);
      wait_for_keys(copier, one_query, copied_keys, copied_values);
      __syncthreads();
      FragC logits[kStep / 8];
      multiply_keys<Layout>(logits, p.q.dtype, queries, keys, 0);
      __syncthreads();
      if (next <= last) {
        copier.copy_keys(copied, next, wanted, copied_keys);
      } else {
        ptx::cp_async_commit();
      }

      // The softmax and the values, after which the next values may come.
      to_logits(logits, factors);
      const float2 step_max = cap_and_mask(p, logits, seen, start, one_query && wanted.covers(start, kStep));
      sums.add(logits, step_max, values, 0, [] {
        ptx::cp_async_wait<1>();
        __syncthreads();
      });
      __syncthreads();
      if (next <= last) copier.copy_values(copied, next, wanted, copied_values);
    }
    write_partials(rows, seen, span, sums.slices, 0, 1, sums.row_max, sums.row_sums);
  }
}

}  // namespace jax_nvfp4
