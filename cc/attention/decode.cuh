// Attention for few queries: one kernel writes each span's partial result, and that of `partials.cuh` merges
// them.
//
// With few spans, latency counts, and `span_kernel` puts eight warps on each, as in `span.cuh`. With many
// spans of short heads, that costs too many instructions, and `stream_kernel` gives each to one warp.
//
// Both are launched with a grid of (sequences * kv_heads, CTAs that take turns at the spans, tiles of rows).
#pragma once

#include "attention/span.cuh"

namespace jax_nvfp4 {

template <class Layout>
struct SpanMemory {
  uint8_t keys[SharedSpan<Layout>::kLoadBytes], values[SharedSpan<Layout>::kLoadBytes];
  SpanScratch<Layout> scratch;
};

template <class Layout>
__global__ void __launch_bounds__(32 * kSpanWarps, 3)
    span_kernel(Pdl pdl, const __grid_constant__ AttentionParams p) {
  constexpr int kSpan = Layout::kSpan;
  static_assert(SharedSpan<Layout>::kLoad == kSpan);
  extern __shared__ __align__(128) uint8_t span_memory[];
  auto& memory = *reinterpret_cast<SpanMemory<Layout>*>(span_memory);
  const uint32_t keys = ptx::shared_address(memory.keys), values = ptx::shared_address(memory.values);
  const int lane = threadIdx.x % 32, warp = ptx::uniform(threadIdx.x / 32);

  // While the kernel before still runs: the first span's pages, and what the rows see.
  trigger_next_kernel(pdl);
  const Rows rows(p, blockIdx.x, blockIdx.z * kWarpRows, kWarpRows);
  TokenCopier<Layout, kSpan, 32 * kSpanWarps> copier;
  copier.look_up(rows, blockIdx.y * kSpan);
  const float scale = logit_scale(p);
  const Range seen[] = {visible_in_round(p, rows.position(lane / 4), kSpan),
                        visible_in_round(p, rows.position(lane / 4 + 8), kSpan)};
  const Range wanted = seen_by_any(seen);
  const int first_span = first_own_span<Layout>(wanted);
  if (first_span != blockIdx.y) copier.look_up(rows, first_span * kSpan);  // the guess above was wrong
  const bool one_query = rows.are_one_query();
  wait_for_previous_kernel();

  bool is_first = true;
#pragma unroll 1
  for (int span = first_span; span * kSpan <= wanted.last; span += gridDim.y) {
    const int start = span * kSpan;

    // Load the span. The first time, the queries are fetched before it and converted while it arrives.
    SpanQueries<Layout> queries;
    if (is_first) queries.fetch(rows, threadIdx.x);
    if (!is_first) __syncthreads();  // the span before has been read
    copier.copy_keys(rows, start, wanted, keys);
    copier.copy_values(rows, start, wanted, values);
    if ((span + gridDim.y) * kSpan <= wanted.last) copier.look_up(rows, (span + gridDim.y) * kSpan);
    if (is_first) queries.write(rows, threadIdx.x, scale, memory.scratch);
    is_first = false;
    wait_for_keys(copier, one_query, keys, values);
    __syncthreads();

    SharedSpan<Layout> sums(warp);
    sums.add(p, memory.scratch, keys, values, seen, start, one_query && wanted.covers(start, kSpan),
             WholeCta{}, [] { ptx::cp_async_wait<0>(); });
    sums.write(rows, seen, span);
  }
}

// It holds one step. The next keys arrive while it multiplies the values, and the next values while it does
// the keys.
template <class Layout>
struct StreamMemory {
  uint8_t keys[Layout::kStep * Layout::kTokenBytes], values[Layout::kStep * Layout::kTokenBytes];
  uint8_t queries[Layout::kQueryBytes];
  float factors[kWarpRows];
};

template <class Layout>
__global__ void __launch_bounds__(32, 8) stream_kernel(Pdl pdl, const __grid_constant__ AttentionParams p) {
  constexpr int kStep = Layout::kStep, kSpan = Layout::kSpan;
  extern __shared__ __align__(128) uint8_t stream_memory[];
  auto& memory = *reinterpret_cast<StreamMemory<Layout>*>(stream_memory);
  const uint32_t keys = ptx::shared_address(memory.keys), values = ptx::shared_address(memory.values);
  const uint32_t queries = ptx::shared_address(memory.queries);

  // While the kernel before still runs: the first step's pages, and what the rows see.
  const Rows rows(p, blockIdx.x, blockIdx.z * kWarpRows, kWarpRows);
  TokenCopier<Layout, kStep, 32> copier;
  copier.look_up(rows, blockIdx.y * kSpan);
  const float scale = logit_scale(p);
  const Range seen[] = {visible_in_round(p, rows.position(threadIdx.x / 4), kSpan),
                        visible_in_round(p, rows.position(threadIdx.x / 4 + 8), kSpan)};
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
    if (start != blockIdx.y * kSpan) copier.look_up(rows, start);
    copier.copy_keys(rows, start, wanted, keys);
    copier.copy_values(rows, start, wanted, values);
    if (is_first) factors = write_queries<Layout>(rows, 0, scale, queries, memory.factors);
    is_first = false;

    SpanSums<Layout, Layout::kSlices> sums;
#pragma unroll 1
    for (; start <= last; start += kStep) {
      // The scores, after which the next keys may come. An empty group keeps the waits' counts the same.
      const int next = start + kStep;
      copier.look_up(rows, next);
      wait_for_keys(copier, one_query, keys, values);
      __syncwarp();
      FragC logits[kStep / 8];
      multiply_keys<Layout>(logits, p.q.dtype, queries, keys, 0);
      __syncwarp();
      if (next <= last) {
        copier.copy_keys(rows, next, wanted, keys);
      } else {
        ptx::cp_async_commit();
      }

      // The softmax and the values, after which the next values may come.
      to_logits(logits, factors);
      const float2 step_max = cap_and_mask(p, logits, seen, start, one_query && wanted.covers(start, kStep));
      sums.add(logits, step_max, values, 0, [] {
        ptx::cp_async_wait<1>();
        __syncwarp();
      });
      __syncwarp();
      if (next <= last) copier.copy_values(rows, next, wanted, values);
    }
    write_partials(rows, seen, span, sums.slices, 0, 1, sums.row_max, sums.row_sums);
  }
}

}  // namespace jax_nvfp4
