// Decode's scratch: how the spans' partial results are written, and the kernel that merges them.
//
// Each query and head has `slots` of them, of which the first is for its first span of the round.
#pragma once

#include "attention/softmax.cuh"
#include "device/team.cuh"

namespace jax_nvfp4 {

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
    const int slot = span - uint32_t(seen[r].first) / Layout::kSpan;
    float* const to = rows.p.partials +
                      (rows.head(lane / 4 + 8 * r) * rows.p.slots + slot) * partial_floats(Layout::kHeadDim);
#pragma unroll
    for (int i = 0; i < Slices; ++i) {
      float* const slice = to + 16 * (first_slice + i * stride);
      const float2 first = slices[i].pair(r, 0), second = slices[i].pair(r, 1);
      if constexpr (Layout::kFp8) {  // the pairs are adjacent
        *reinterpret_cast<float4*>(slice + Layout::feature(0)) = {first.x, first.y, second.x, second.y};
      } else {
        *reinterpret_cast<float2*>(slice + Layout::feature(0)) = first;
        *reinterpret_cast<float2*>(slice + Layout::feature(1)) = second;
      }
    }
    if (first_slice == 0 && lane % 4 == 0) {
      *reinterpret_cast<float2*>(to + Layout::kHeadDim) =
          r ? float2{row_max.y, row_sums.z} : float2{row_max.x, row_sums.x};
    }
  }
}

template <int Width>
struct alignas(4 * Width) AdjacentFloats {
  float values[Width];
};

// Merges the spans of one of the queries' heads, with a thread per `Width` features. It takes `Batch` spans
// at a time, and lane i works out the factors of the batch's span i.
template <int HeadDim, int Batch, int Width, class Team>
__device__ __forceinline__ void merge_spans(const AttentionParams& p, int head, Team team) {
  constexpr int kPitch = partial_floats(HeadDim);
  using Own = AdjacentFloats<Width>;
  const int lane = threadIdx.x % 32, span = span_tokens(HeadDim, bytes_of(p.k.dtype));
  const int position = p.positions[p.kv_heads.quotient(p.group.quotient(head))];
  const float v_scale = *p.v_scale, sink = sink_logit(p, head);
  const Range seen = visible_in_round(p, position, span);
  const int end =
      seen.last < 0 ? 0 : ((seen.last - (seen.first & -span)) >> (__ffs(span) - 1)) + 1;  // of its slots
  float* const slots = p.partials + int64_t{head} * p.slots * kPitch;
  float* const carried = slots + p.spans * kPitch;  // between rounds, in the form of a span's result

  // One batch is in flight while the one before is merged. Spans past the end are empty.
  float2 next_max_and_sum;
  Own next_partials[Batch];
  const auto fetch = [&](int first, auto&& reader) {
    const float* from = slots + first * kPitch;
    const int count = min(end - first, Batch);
    next_max_and_sum = lane < count
                           ? reader.at(reinterpret_cast<const float2*>(from + lane * kPitch + HeadDim))
                           : float2{kNoMax, 0};
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      next_partials[i] = {};
      if (i < count)
        next_partials[i] = reader.at(reinterpret_cast<const Own*>(from + i * kPitch) + team.thread());
    }
  };
  team.read_operands([&](auto&& reader) { fetch(0, reader); });
  if (p.spans_before > 0 && end == 0) return;  // an earlier round has finished it
  if (end > Batch) team.wait_for_operands();
  const bool has_gate = p.gate && position >= 0;
  const int64_t first_output = int64_t{head} * HeadDim + team.thread() * Width;
  uint32_t gates[Width];
#pragma unroll
  for (int j = 0; j < Width; ++j) gates[j] = has_gate ? fetch_one(p.gate.from(first_output), j) : 0;

  Own total = {};
  float row_sum = 0, row_max = kNoMax;
  if (p.spans_before > 0) {
    total = reinterpret_cast<const Own*>(carried)[team.thread()];
    row_max = carried[HeadDim];
    row_sum = carried[HeadDim + 1];
  }
#pragma unroll 1
  for (int first = 0; first < end; first += Batch) {
    const float span_max = next_max_and_sum.x, span_sum = next_max_and_sum.y;
    Own partials[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) partials[i] = next_partials[i];
    if (first + Batch < end) fetch(first + Batch, PlainReader{});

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
#pragma unroll
      for (int j = 0; j < Width; ++j) {
        total.values[j] = merge(total.values[j], for_total, partials[i].values[j], for_span);
      }
      row_sum = merge(row_sum, for_total, of_span(span_sum), for_span);
    }
  }

  if (end > 0 && seen.last < position) {  // a later round has more spans
    team.sync();                          // all have read what was carried here
    reinterpret_cast<Own*>(carried)[team.thread()] = total;
    if (team.thread() == 0) *reinterpret_cast<float2*>(carried + HeadDim) = {row_max, row_sum};
    return;
  }

  bool spoiled = false;
#pragma unroll
  for (int j = 0; j < Width; ++j) {
    if (has_gate) total.values[j] = gated(total.values[j], widen_one(gates[j], p.gate.dtype));
    spoiled |= !isfinite(total.values[j]);
  }
  row_sum = with_sink(row_sum, row_max, sink);
  const float factor = output_factor(p, v_scale, position, row_sum, team.any(spoiled));
#pragma unroll
  for (int j = 0; j < Width; ++j) store_one(p.out, first_output + j, to_output(total.values[j], factor));
}

// A CTA per query and head.
template <int HeadDim, int Batch, int Width>
__global__ void __launch_bounds__(HeadDim / Width)
    merge_kernel(Pdl pdl, const __grid_constant__ AttentionParams p) {
  trigger_next_kernel(pdl);
  merge_spans<HeadDim, Batch, Width>(p, blockIdx.x, WholeCta{});
  flush_writes(pdl);
}

}  // namespace jax_nvfp4
