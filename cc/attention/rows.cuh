// The attention kernels' rows, and what each of them may see.
//
// A *row* is one query of one head. The rows of a sequence and KV head go query by query, and a warp's MMA
// takes 16 as its A operand. So a lane has two of them: lane / 4, and the one eight further.
#pragma once

#include <climits>

#include "attention/attention.h"
#include "device/ptx.cuh"

namespace jax_nvfp4 {

constexpr int kWarpRows = 16;

// The positions from `first` to `last`.
struct Range {
  int first, last;

  __device__ bool has(int position) const { return first <= position && position <= last; }
  __device__ bool meets(int from, int count) const { return first < from + count && from <= last; }
  __device__ bool covers(int from, int count) const { return first <= from && from + count - 1 <= last; }
};

// Some adjacent rows of one sequence and KV head.
struct Rows {
  const AttentionParams& p;
  int sequence, kv_head, first, count;

  // `sequence_head` counts through the KV heads of all sequences.
  __device__ Rows(const AttentionParams& p, int sequence_head, int first, int most)
      : p(p),
        sequence(p.kv_heads.quotient(sequence_head)),
        kv_head(p.kv_heads.remainder(sequence_head)),
        first(first),
        count(min(most, p.queries * p.group.value - first)) {}

  // Among all the call's queries; and among all their heads.
  __device__ int query(int row) const { return sequence * p.queries + p.group.quotient(first + row); }
  __device__ int64_t head(int row) const {
    return (query(row) * p.kv_heads.value + kv_head) * p.group.value + p.group.remainder(first + row);
  }
  __device__ int position(int row) const { return row < count ? p.positions[query(row)] : -1; }

  // If so, they all see the same tokens.
  __device__ bool are_one_query() const { return query(0) == query(count - 1); }
};

__device__ __forceinline__ bool beyond_table(const AttentionParams& p, int position) {
  return position >> p.page_shift >= p.table_width;
}

// What a query reads. One that is beyond its table reads nothing, and gets NaN at the end.
__device__ __forceinline__ Range visible(const AttentionParams& p, int position) {
  return position < 0 || beyond_table(p, position) ? Range{.first = INT_MAX, .last = -1}
                                                   : Range{max(position - (p.window - 1), 0), position};
}

// The part of that which is in this round's spans.
__device__ __forceinline__ Range visible_in_round(const AttentionParams& p, int position, int span_tokens) {
  const Range all = visible(p, position);
  const uint32_t start = uint32_t(all.first & -span_tokens) + p.spans_before * span_tokens;
  const uint32_t first = max(uint32_t(all.first), start);
  const uint32_t last = min(uint32_t(all.last), start + p.spans * span_tokens - 1);
  const bool is_empty = (all.last < 0) | (first > last);  // a branch would keep the rows' loads apart
  return {.first = is_empty ? INT_MAX : int(first), .last = is_empty ? -1 : int(last)};
}

// Several CTAs or teams take turns at the spans that meet `wanted`. This is where one of them begins.
template <class Layout>
__device__ __forceinline__ int first_own_span(Range wanted, int turn = blockIdx.y) {
  return (wanted.last < 0 ? 0 : uint32_t(wanted.first) / Layout::kSpan) + turn;
}

// Over the warp, whose lanes have two ranges each: the least range that has them all.
__device__ __forceinline__ Range seen_by_any(const Range (&ranges)[2]) {
  return {.first = __reduce_min_sync(ptx::kAllLanes, min(ranges[0].first, ranges[1].first)),
          .last = __reduce_max_sync(ptx::kAllLanes, max(ranges[0].last, ranges[1].last))};
}

__device__ __forceinline__ Range seen_by_all(const Range (&ranges)[2]) {
  return {.first = __reduce_max_sync(ptx::kAllLanes, max(ranges[0].first, ranges[1].first)),
          .last = __reduce_min_sync(ptx::kAllLanes, min(ranges[0].last, ranges[1].last))};
}

}  // namespace jax_nvfp4
