// Attention for few queries: a CTA per span, and a second kernel that merges the spans.
//
// With few spans, latency counts, and `span_kernel` puts eight warps on each. They first share out its keys,
// and then the values' features. Neither splits a sum, so the order is that of one warp taking step after
// step. With many spans, that costs too many instructions, and `stream_kernel` does give each to one warp.
#pragma once

#include "attention/softmax.cuh"

namespace jax_nvfp4 {

constexpr int kSpanWarps = 8;

template <class Layout>
struct SpanMemory {
  static constexpr int kCacheBytes = Layout::kSpan * Layout::kTokenBytes;
  uint8_t keys[kCacheBytes];  // and then the weights, as [16 tokens][lane]
  uint8_t values[kCacheBytes];
  uint8_t queries[Layout::kQueryBytes];
  float factors[kWarpRows];
  float2 peaks[kSpanWarps][8];
};

// Writes a warp's slices, which are `stride` apart, for the rows that see the span. The first slice has the
// rest too.
template <class Layout, int Slices>
__device__ __forceinline__ void write_partials(const Rows& rows, const Range (&seen)[2], int span,
                                               const SliceSums<Layout> (&sums)[Slices], int first_slice,
                                               int stride, float2 peak, float4 weight_sums) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (!seen[r].meets(span * Layout::kSpan, Layout::kSpan)) continue;
    float* const to = rows.p.partials +
                      (rows.index(lane / 4 + 8 * r) * rows.p.spans + span) * partial_floats(Layout::kHeadDim);
#pragma unroll
    for (int i = 0; i < 2 * Slices; ++i) {
      *reinterpret_cast<float2*>(to + 16 * (first_slice + i / 2 * stride) + Layout::feature(i % 2)) =
          sums[i / 2].pair(r, i % 2);
    }
    if (first_slice == 0 && lane % 4 == 0) {
      *reinterpret_cast<float2*>(to + Layout::kHeadDim) =
          r ? float2{peak.y, weight_sums.z} : float2{peak.x, weight_sums.x};
    }
  }
}

// Launched with a grid of (sequences * kv_heads, CTAs that take turns at the spans, tiles of rows).
template <class Layout>
__global__ void __launch_bounds__(32 * kSpanWarps, 3)
    span_kernel(bool followed, const __grid_constant__ AttentionParams p) {
  using Type = typename Layout::Type;
  constexpr int kSpan = Layout::kSpan, kSteps = kSpan / kStepTokens, kTiles = kSpan / kSpanWarps / 8;
  constexpr int kOwnSlices = ceil_div(Layout::kSlices, kSpanWarps), kStepWarps = kSpanWarps / kSteps;
  constexpr int kRowsAtOnce = 32 * kSpanWarps / QueryRow<Layout>::kLanes;
  extern __shared__ __align__(128) uint8_t span_memory[];
  auto& memory = *reinterpret_cast<SpanMemory<Layout>*>(span_memory);
  const uint32_t keys = ptx::shared_address(memory.keys), values = ptx::shared_address(memory.values);
  const int lane = threadIdx.x % 32, warp = ptx::uniform(threadIdx.x / 32);

  ptx::let_next_kernel_start(followed);
  const Rows rows(p, blockIdx.x, blockIdx.z * kWarpRows, kWarpRows);
  TokenCopier<Layout, kSpan, 32 * kSpanWarps> copier;
  copier.look_up(rows, blockIdx.y * kSpan);
  const float scale = logit_scale(p);
  const Range seen[] = {visible(p, rows.position(lane / 4)), visible(p, rows.position(lane / 4 + 8))};
  const Range wanted = hull(seen[0], seen[1]);
  const bool alike = rows.query(0) == rows.query(rows.count - 1);
  ptx::wait_for_previous_kernel();

  bool first = true;
#pragma unroll 1
  for (int span = blockIdx.y; span < p.spans && span * kSpan <= wanted.last; span += gridDim.y) {
    const int start = span * kSpan;
    if (!wanted.meets(start, kSpan)) continue;
    if (span != blockIdx.y) copier.look_up(rows, start);
    QueryRow<Layout> queries[kWarpRows / kRowsAtOnce];
    const int own_row = threadIdx.x / QueryRow<Layout>::kLanes;
#pragma unroll
    for (int i = 0; i < kWarpRows / kRowsAtOnce && first; ++i)
      queries[i].fetch(rows, own_row + i * kRowsAtOnce);
    if (!first) __syncthreads();
    copier.copy_keys(rows, start, wanted, keys);
    copier.copy_values(rows, start, wanted, values);
#pragma unroll
    for (int i = 0; i < kWarpRows / kRowsAtOnce && first; ++i) {
      const int row = own_row + i * kRowsAtOnce;
      if (ptx::uniform(row) >= rows.count) break;  // stale bytes in one row reach no other
      const float factor = queries[i].write(p.q.dtype, scale, row, ptx::shared_address(memory.queries));
      if (threadIdx.x % QueryRow<Layout>::kLanes == 0) memory.factors[row] = factor;
    }
    first = false;
    if (alike) {
      ptx::wait_copies<1>();
    } else {
      ptx::wait_copies<0>();
      copier.quarantine(keys, values);
    }
    __syncthreads();

    float4 scores[kTiles];
    multiply_keys<Layout>(scores, p.q.dtype, ptx::shared_address(memory.queries), keys, 8 * kTiles * warp);
    const float2 own = to_logits(scores, {memory.factors[lane / 4], memory.factors[lane / 4 + 8]}, seen,
                                 start + 8 * kTiles * warp, alike && wanted.covers(start, kSpan));
    if (lane % 4 == 0) memory.peaks[warp][lane / 4] = own;
    __syncthreads();

    float2 peaks[kSteps], running = {kNoPeak, kNoPeak}, own_peak;
#pragma unroll
    for (int other = 0; other < kSpanWarps; ++other) {
      peaks[other / kStepWarps] = running = larger(running, memory.peaks[other][lane / 4]);
      if (other / kStepWarps == warp / kStepWarps) own_peak = running;
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const int tile = kTiles * warp + i;
      reinterpret_cast<uint2*>(memory.keys + tile / 2 * kFragmentBytes)[2 * lane + tile % 2] =
          to_weights<Type>(scores[i], own_peak);
    }
    ptx::wait_copies<0>();
    __syncthreads();
    if (warp >= Layout::kSlices) continue;

    SliceSums<Layout> sums[kOwnSlices];
    float4 weight_sums = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t weights[kStepTokens / 16][4];
#pragma unroll
      for (int i = 0; i < kStepTokens / 16; ++i) {
        const uint4 words = reinterpret_cast<const uint4*>(memory.keys + (step * kStepTokens / 16 + i) *
                                                                             kFragmentBytes)[lane];
        weights[i][0] = words.x, weights[i][1] = words.y, weights[i][2] = words.z, weights[i][3] = words.w;
      }
      const float4 shrink = decay(peaks[max(step - 1, 0)], peaks[step]);
      weight_sums = times(weight_sums, shrink);
      if (warp == 0) add_weights<Type>(weight_sums, weights);
#pragma unroll
      for (int i = 0; i < kOwnSlices; ++i) {
        for (float4& tile : sums[i].tiles) tile = times(tile, shrink);
        sums[i].add(weights, values, step * kStepTokens, warp + i * kSpanWarps);
      }
    }

    write_partials(rows, seen, span, sums, warp, kSpanWarps, running, weight_sums);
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

// Launched with the same grid.
template <class Layout>
__global__ void __launch_bounds__(32, 8)
    stream_kernel(bool followed, const __grid_constant__ AttentionParams p) {
  constexpr int kSpan = Layout::kSpan;
  extern __shared__ __align__(128) uint8_t stream_memory[];
  auto& memory = *reinterpret_cast<StreamMemory<Layout>*>(stream_memory);
  const uint32_t keys = ptx::shared_address(memory.keys), values = ptx::shared_address(memory.values);
  const uint32_t queries = ptx::shared_address(memory.queries);

  const Rows rows(p, blockIdx.x, blockIdx.z * kWarpRows, kWarpRows);
  TokenCopier<Layout, kStepTokens, 32> copier;
  copier.look_up(rows, blockIdx.y * kSpan);
  const float scale = logit_scale(p);
  const Range seen[] = {visible(p, rows.position(threadIdx.x / 4)),
                        visible(p, rows.position(threadIdx.x / 4 + 8))};
  const Range wanted = hull(seen[0], seen[1]);
  const bool alike = rows.query(0) == rows.query(rows.count - 1);
  ptx::let_next_kernel_start(followed);
  ptx::wait_for_previous_kernel();

  bool first = true;
  float2 factors = {};
#pragma unroll 1
  for (int span = blockIdx.y; span < p.spans && span * kSpan <= wanted.last; span += gridDim.y) {
    if (!wanted.meets(span * kSpan, kSpan)) continue;
    int start = max(span * kSpan, wanted.first / kStepTokens * kStepTokens);
    const int last = min(span * kSpan + kSpan - 1, wanted.last);
    if (start != blockIdx.y * kSpan) copier.look_up(rows, start);
    copier.copy_keys(rows, start, wanted, keys);
    copier.copy_values(rows, start, wanted, values);
    if (first) factors = write_queries<Layout>(rows, 0, scale, queries, memory.factors);
    first = false;

    SpanSums<Layout, Layout::kSlices> sums;
#pragma unroll 1
    for (; start <= last; start += kStepTokens) {
      const int next = start + kStepTokens;
      copier.look_up(rows, next);
      if (alike) {
        ptx::wait_copies<1>();
      } else {
        ptx::wait_copies<0>();
        copier.quarantine(keys, values);
      }
      __syncwarp();
      float4 scores[kStepTokens / 8];
      multiply_keys<Layout>(scores, p.q.dtype, queries, keys, 0);
      __syncwarp();
      next <= last ? copier.copy_keys(rows, next, wanted, keys) : ptx::commit_copies();

      const float2 peak = to_logits(scores, factors, seen, start, alike && wanted.covers(start, kStepTokens));
      sums.add(scores, peak, values, 0, [] { ptx::wait_copies<1>(), __syncwarp(); });
      __syncwarp();
      if (next <= last) copier.copy_values(rows, next, wanted, values);
    }
    write_partials(rows, seen, span, sums.slices, 0, 1, sums.peak, sums.weight_sums);
  }
}

// A CTA per query and head, and a thread per feature. The lanes work out the decays of `Batch` spans at once.
template <int HeadDim, int Batch>
__global__ void __launch_bounds__(HeadDim)
    merge_kernel(bool followed, const __grid_constant__ AttentionParams p) {
  ptx::let_next_kernel_start(followed);
  constexpr int kPitch = partial_floats(HeadDim);
  const int lane = threadIdx.x % 32, span = span_tokens(HeadDim, bytes_of(p.k.dtype));
  const int position = p.positions[p.kv_heads.quotient(p.group.quotient(blockIdx.x))];
  const float v_scale = *p.v_scale;
  const Range seen = visible(p, position);
  const int end = seen.last < 0 ? 0 : seen.last / span + 1;
  ptx::wait_for_previous_kernel();

  float2 next_own;
  float next_values[Batch];
  const auto fetch = [&](int first) {
    const float* from = p.partials + (int64_t{blockIdx.x} * p.spans + first) * kPitch;
    const int count = min(end - first, Batch);
    next_own =
        lane < count ? *reinterpret_cast<const float2*>(from + lane * kPitch + HeadDim) : float2{kNoPeak, 0};
#pragma unroll
    for (int i = 0; i < Batch; ++i) next_values[i] = i < count ? from[i * kPitch + threadIdx.x] : 0;
  };
  fetch(seen.first / span);

  float total = 0, sum = 0, peak = kNoPeak;
#pragma unroll 1
  for (int first = seen.first / span; first < end; first += Batch) {
    const float2 own = next_own;
    float values[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) values[i] = next_values[i];
    if (first + Batch < end) fetch(first + Batch);

    float after = fmaxf(peak, own.x);
#pragma unroll
    for (int distance = 1; distance < Batch; distance *= 2)
      after = fmaxf(after, __shfl_up_sync(0xFFFFFFFF, after, distance));
    const float below = __shfl_up_sync(0xFFFFFFFF, after, 1);
    const float total_decay = decay(lane ? below : peak, after), span_decay = decay(own.x, after);
    peak = __shfl_sync(0xFFFFFFFF, after, Batch - 1);
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const float a = __shfl_sync(0xFFFFFFFF, total_decay, i), b = __shfl_sync(0xFFFFFFFF, span_decay, i);
      total = merge(total, a, values[i], b), sum = merge(sum, a, __shfl_sync(0xFFFFFFFF, own.y, i), b);
    }
  }
  store_one(p.out, int64_t{blockIdx.x} * HeadDim + threadIdx.x,
            to_output(total, output_factor(p, v_scale, position, sum)));
}

}  // namespace jax_nvfp4
