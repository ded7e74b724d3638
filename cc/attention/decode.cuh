// Attention for few queries: one kernel writes each span's partial result, and a second merges them.
//
// With few spans, latency counts, and `span_kernel` puts eight warps on each. They first share out its keys,
// and then the values' features. Neither splits a sum, so the order is that of one warp taking step after
// step. With many spans, that costs too many instructions, and `stream_kernel` does give each to one warp.
//
// Both are launched with a grid of (sequences * kv_heads, CTAs that take turns at the spans, tiles of rows).
#pragma once

#include "attention/queries.cuh"
#include "attention/softmax.cuh"
#include "device/pdl.cuh"

namespace jax_nvfp4 {

constexpr int kSpanWarps = 8;

// Writes a warp's slices, which are `stride` apart, for the rows that see the span. Whoever has the first
// slice writes the maxima and sums too.
template <class Layout, int Slices>
__device__ __forceinline__ void write_partials(const Rows& rows, const Range (&seen)[2], int span,
                                               const OutputSlice<Layout> (&slices)[Slices], int first_slice,
                                               int stride, float2 row_max, FragC row_sums) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (!seen[r].meets(span * Layout::kSpan, Layout::kSpan)) continue;
    float* const to = rows.p.partials +
                      (rows.head(lane / 4 + 8 * r) * rows.p.spans + span) * partial_floats(Layout::kHeadDim);
#pragma unroll
    for (int i = 0; i < 2 * Slices; ++i) {
      *reinterpret_cast<float2*>(to + 16 * (first_slice + i / 2 * stride) + Layout::feature(i % 2)) =
          slices[i / 2].pair(r, i % 2);
    }
    if (first_slice == 0 && lane % 4 == 0) {
      *reinterpret_cast<float2*>(to + Layout::kHeadDim) =
          r ? float2{row_max.y, row_sums.z} : float2{row_max.x, row_sums.x};
    }
  }
}

// Until the thread's copies of keys have arrived. Those of values may still be in flight, unless the rows
// differ in what they see.
template <class Copier>
__device__ __forceinline__ void wait_for_keys(const Copier& copier, bool one_query, uint32_t keys,
                                              uint32_t values) {
  if (one_query) {
    ptx::cp_async_wait<1>();
  } else {
    ptx::cp_async_wait<0>();
    copier.move_nans_to_keys(keys, values);
  }
}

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
  constexpr int kSpan = Layout::kSpan, kSpanSteps = kSpan / kStepTokens;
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
  const Range seen[] = {visible(p, rows.position(lane / 4)), visible(p, rows.position(lane / 4 + 8))};
  const Range wanted = seen_by_any(seen);
  const bool one_query = rows.are_one_query();
  wait_for_previous_kernel();

  bool is_first = true;
#pragma unroll 1
  for (int span = blockIdx.y; span < p.spans && span * kSpan <= wanted.last; span += gridDim.y) {
    const int start = span * kSpan;
    if (!wanted.meets(start, kSpan)) continue;

    // 1. Load the span. The first time, the queries are fetched before it and converted while it arrives.
    if (span != blockIdx.y) copier.look_up(rows, start);
    QueryRow<Layout> queries[kOwnQueries];
    const int own_row = threadIdx.x / kQueryLanes;
#pragma unroll
    for (int i = 0; i < kOwnQueries && is_first; ++i) queries[i].fetch(rows, own_row + i * kRowsAtOnce);
    if (!is_first) __syncthreads();  // the span before has been read
    copier.copy_keys(rows, start, wanted, keys);
    copier.copy_values(rows, start, wanted, values);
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
    const float2 own_max = to_logits(logits, {memory.factors[lane / 4], memory.factors[lane / 4 + 8]}, seen,
                                     start + own_first, one_query && wanted.covers(start, kSpan));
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
      StepProbabilities probabilities;
#pragma unroll
      for (int i = 0; i < kStepTokens / 16; ++i) {
        const uint8_t* fragment = memory.keys + (step * kStepTokens / 16 + i) * kFragmentBytes;
        assign(probabilities[i], reinterpret_cast<const uint4*>(fragment)[lane]);
      }
      const float4 factors = rescaling(max_after[max(step - 1, 0)], max_after[step]);
      row_sums = times(row_sums, factors);
      if (warp == 0) add_probabilities<Type>(row_sums, probabilities);
#pragma unroll
      for (int i = 0; i < kOwnSlices; ++i) {
        slices[i].rescale(factors);
        slices[i].add(probabilities, values, step * kStepTokens, warp + i * kSpanWarps);
      }
    }
    write_partials(rows, seen, span, slices, warp, kSpanWarps, row_max, row_sums);
  }
}

// It holds one step. The next keys arrive while it multiplies the values, and the next values while it does
// the keys.
template <class Layout>
struct StreamMemory {
  uint8_t keys[kStepTokens * Layout::kTokenBytes], values[kStepTokens * Layout::kTokenBytes];
  uint8_t queries[Layout::kQueryBytes];
  float factors[kWarpRows];
};

template <class Layout>
__global__ void __launch_bounds__(32, 8) stream_kernel(Pdl pdl, const __grid_constant__ AttentionParams p) {
  constexpr int kSpan = Layout::kSpan;
  extern __shared__ __align__(128) uint8_t stream_memory[];
  auto& memory = *reinterpret_cast<StreamMemory<Layout>*>(stream_memory);
  const uint32_t keys = ptx::shared_address(memory.keys), values = ptx::shared_address(memory.values);
  const uint32_t queries = ptx::shared_address(memory.queries);

  // While the kernel before still runs: the first step's pages, and what the rows see.
  const Rows rows(p, blockIdx.x, blockIdx.z * kWarpRows, kWarpRows);
  TokenCopier<Layout, kStepTokens, 32> copier;
  copier.look_up(rows, blockIdx.y * kSpan);
  const float scale = logit_scale(p);
  const Range seen[] = {visible(p, rows.position(threadIdx.x / 4)),
                        visible(p, rows.position(threadIdx.x / 4 + 8))};
  const Range wanted = seen_by_any(seen);
  const bool one_query = rows.are_one_query();
  trigger_next_kernel(pdl);
  wait_for_previous_kernel();

  bool is_first = true;
  float2 factors = {};
#pragma unroll 1
  for (int span = blockIdx.y; span < p.spans && span * kSpan <= wanted.last; span += gridDim.y) {
    if (!wanted.meets(span * kSpan, kSpan)) continue;

    // Load the span's first step that any row sees.
    int start = max(span * kSpan, wanted.first / kStepTokens * kStepTokens);
    const int last = min(span * kSpan + kSpan - 1, wanted.last);
    if (start != blockIdx.y * kSpan) copier.look_up(rows, start);
    copier.copy_keys(rows, start, wanted, keys);
    copier.copy_values(rows, start, wanted, values);
    if (is_first) factors = write_queries<Layout>(rows, 0, scale, queries, memory.factors);
    is_first = false;

    SpanSums<Layout, Layout::kSlices> sums;
#pragma unroll 1
    for (; start <= last; start += kStepTokens) {
      // The scores, after which the next keys may come. An empty group keeps the waits' counts the same.
      const int next = start + kStepTokens;
      copier.look_up(rows, next);
      wait_for_keys(copier, one_query, keys, values);
      __syncwarp();
      FragC logits[kStepTokens / 8];
      multiply_keys<Layout>(logits, p.q.dtype, queries, keys, 0);
      __syncwarp();
      if (next <= last) {
        copier.copy_keys(rows, next, wanted, keys);
      } else {
        ptx::cp_async_commit();
      }

      // The softmax and the values, after which the next values may come.
      const float2 step_max =
          to_logits(logits, factors, seen, start, one_query && wanted.covers(start, kStepTokens));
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

// A CTA per query and head, and a thread per feature. It takes `Batch` spans at a time, and lane i works out
// the factors of the batch's span i.
template <int HeadDim, int Batch>
__global__ void __launch_bounds__(HeadDim) merge_kernel(Pdl pdl, const __grid_constant__ AttentionParams p) {
  trigger_next_kernel(pdl);
  constexpr int kPitch = partial_floats(HeadDim);
  const int lane = threadIdx.x % 32, span = span_tokens(HeadDim, bytes_of(p.k.dtype));
  const int position = p.positions[p.kv_heads.quotient(p.group.quotient(blockIdx.x))];
  const float v_scale = *p.v_scale, sink = sink_logit(p, blockIdx.x);
  const Range seen = visible(p, position);
  const int end = seen.last < 0 ? 0 : seen.last / span + 1;
  wait_for_previous_kernel();

  // One batch is in flight while the one before is merged. Spans past the end are empty.
  float2 next_max_and_sum;
  float next_partials[Batch];
  const auto fetch = [&](int first) {
    const float* from = p.partials + (int64_t{blockIdx.x} * p.spans + first) * kPitch;
    const int count = min(end - first, Batch);
    next_max_and_sum =
        lane < count ? *reinterpret_cast<const float2*>(from + lane * kPitch + HeadDim) : float2{kNoMax, 0};
#pragma unroll
    for (int i = 0; i < Batch; ++i) next_partials[i] = i < count ? from[i * kPitch + threadIdx.x] : 0;
  };
  fetch(seen.first / span);

  float total = 0, row_sum = 0, row_max = kNoMax;
#pragma unroll 1
  for (int first = seen.first / span; first < end; first += Batch) {
    const float span_max = next_max_and_sum.x, span_sum = next_max_and_sum.y;
    float partials[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) partials[i] = next_partials[i];
    if (first + Batch < end) fetch(first + Batch);

    // A scan over the lanes gives the running maximum before and after each span.
    float max_after = fmaxf(row_max, span_max);
#pragma unroll
    for (int distance = 1; distance < Batch; distance *= 2) {
      max_after = fmaxf(max_after, __shfl_up_sync(ptx::kAllLanes, max_after, distance));
    }
    const float max_before = __shfl_up_sync(ptx::kAllLanes, max_after, 1);
    const float total_factor = rescaling(lane ? max_before : row_max, max_after);
    const float span_factor = rescaling(span_max, max_after);
    row_max = __shfl_sync(ptx::kAllLanes, max_after, Batch - 1);

    // Every thread merges the spans in order.
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const auto of_span = [&](float value) { return __shfl_sync(ptx::kAllLanes, value, i); };
      const float for_total = of_span(total_factor), for_span = of_span(span_factor);
      total = merge(total, for_total, partials[i], for_span);
      row_sum = merge(row_sum, for_total, of_span(span_sum), for_span);
    }
  }

  row_sum = with_sink(row_sum, row_max, sink);
  const bool spoiled = __syncthreads_or(!isfinite(total));
  store_one(p.out, int64_t{blockIdx.x} * HeadDim + threadIdx.x,
            to_output(total, output_factor(p, v_scale, position, row_sum, spoiled)));
  flush_writes(pdl);
}

}  // namespace jax_nvfp4
