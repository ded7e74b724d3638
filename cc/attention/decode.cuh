// Attention for few queries: one kernel writes each span's partial result, and that of `partials.cuh` merges
// them.
//
// With few spans, latency counts, and `span_kernel` puts eight warps on each. They first share out its keys,
// and then the values' features. Neither splits a sum, so the order is that of one warp taking step after
// step. With many spans of short heads, that costs too many instructions, and `stream_kernel` does give each
// to one warp.
//
// Both are launched with a grid of (sequences * kv_heads, CTAs that take turns at the spans, tiles of rows).
#pragma once

#include "attention/partials.cuh"
#include "attention/queries.cuh"
#include "device/pdl.cuh"

namespace jax_nvfp4 {

constexpr int kSpanWarps = 8;

template <class Layout>
struct SpanMemory {
  static constexpr int kCacheBytes = Layout::kSpan * Layout::kTokenBytes;
  uint8_t keys[kCacheBytes];  // and then the probabilities, as a `FragA` for every 16 tokens
  uint8_t values[kCacheBytes];
  uint8_t queries[Layout::kQueryBytes];
  float factors[kWarpRows];
  float2 maxima[kSpanWarps][8];  // of each warp's keys, by quad
};

template <class Layout>
__global__ void __launch_bounds__(32 * kSpanWarps, 3)
    span_kernel(Pdl pdl, const __grid_constant__ AttentionParams p) {
  using Type = typename Layout::Type;
  constexpr int kStep = Layout::kStep, kSpan = Layout::kSpan, kSpanSteps = kSpan / kStep;
  constexpr int kWarpsPerStep = kSpanWarps / kSpanSteps;
  constexpr int kOwnTiles = kSpan / kSpanWarps / 8;  // of eight keys
  constexpr int kOwnSlices = ceil_div(Layout::kSlices, kSpanWarps);
  constexpr int kQueryLanes = QueryRow<Layout>::kLanes, kRowsAtOnce = 32 * kSpanWarps / kQueryLanes;
  constexpr int kOwnQueries = kWarpRows / kRowsAtOnce;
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

    // 1. Load the span. The first time, the queries are fetched before it and converted while it arrives.
    QueryRow<Layout> queries[kOwnQueries];
    const int own_row = threadIdx.x / kQueryLanes;
#pragma unroll
    for (int i = 0; i < kOwnQueries && is_first; ++i) queries[i].fetch(rows, own_row + i * kRowsAtOnce);
    if (!is_first) __syncthreads();  // the span before has been read
    copier.copy_keys(rows, start, wanted, keys);
    copier.copy_values(rows, start, wanted, values);
    if ((span + gridDim.y) * kSpan <= wanted.last) copier.look_up(rows, (span + gridDim.y) * kSpan);
#pragma unroll
    for (int i = 0; i < kOwnQueries && is_first; ++i) {
      const int row = own_row + i * kRowsAtOnce;
      if (ptx::uniform(row) >= rows.count) break;  // stale bytes in one row reach no other
      const float factor = queries[i].write(p.q.dtype, scale, row, ptx::shared_address(memory.queries));
      if (threadIdx.x % kQueryLanes == 0) memory.factors[row] = factor;
    }
    is_first = false;
    wait_for_keys(copier, one_query, keys, values);
    __syncthreads();

    // 2. Each warp has an eighth of the keys: their logits, and the maxima over them.
    FragC logits[kOwnTiles];
    const int own_first = 8 * kOwnTiles * warp;
    multiply_keys<Layout>(logits, p.q.dtype, ptx::shared_address(memory.queries), keys, own_first);
    to_logits(logits, {memory.factors[lane / 4], memory.factors[lane / 4 + 8]});
    const float2 own_max =
        cap_and_mask(p, logits, seen, start + own_first, one_query && wanted.covers(start, kSpan));
    if (lane % 4 == 0) memory.maxima[warp][lane / 4] = own_max;
    __syncthreads();

    // 3. The running maximum after each step, as one warp would have had it. Each warp's probabilities are
    // relative to that of its own step, and take the keys' place.
    float2 max_after[kSpanSteps], row_max = {kNoMax, kNoMax}, max_after_own;
#pragma unroll
    for (int other = 0; other < kSpanWarps; ++other) {
      row_max = larger(row_max, memory.maxima[other][lane / 4]);
      max_after[other / kWarpsPerStep] = row_max;
      if (other / kWarpsPerStep == warp / kWarpsPerStep) max_after_own = row_max;
    }
#pragma unroll
    for (int i = 0; i < kOwnTiles; ++i) {
      const int tile = kOwnTiles * warp + i;
      auto* const halves = reinterpret_cast<uint2*>(memory.keys + tile / 2 * kFragmentBytes);
      halves[2 * lane + tile % 2] = to_probabilities<Type>(logits[i], max_after_own);
    }
    ptx::cp_async_wait<0>();
    __syncthreads();
    if (warp >= Layout::kSlices) continue;

    // 4. Each warp has every eighth slice of the features, and takes the steps in order.
    OutputSlice<Layout> slices[kOwnSlices];
    FragC row_sums = {};
#pragma unroll
    for (int step = 0; step < kSpanSteps; ++step) {
      StepProbabilities<Layout> probabilities;
#pragma unroll
      for (int i = 0; i < kStep / 16; ++i) {
        const uint8_t* fragment = memory.keys + (step * kStep / 16 + i) * kFragmentBytes;
        assign(probabilities[i], reinterpret_cast<const uint4*>(fragment)[lane]);
      }
      const float4 factors = rescaling(max_after[max(step - 1, 0)], max_after[step]);
      row_sums = times(row_sums, factors);
      if (warp == 0) add_probabilities<Layout>(row_sums, probabilities);
#pragma unroll
      for (int i = 0; i < kOwnSlices; ++i) {
        slices[i].rescale(factors);
        slices[i].add(probabilities, values, step * kStep, warp + i * kSpanWarps);
      }
    }
    write_partials(rows, seen, span, slices, warp, kSpanWarps, row_max, row_sums);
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
