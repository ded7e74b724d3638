// Causal grouped-query attention over a paged cache.
//
// The context is cut into *spans* at fixed positions, as in flash decoding's split-KV. Each span starts from
// nothing and takes its *steps* in order, by the online softmax. The spans are then merged from left to
// right. What a query cannot see changes no bit of any of that, so its result is the same whichever kernel
// computes it, and whatever shares the call.
//
// Decode keeps the spans' partial results in scratch. Where that has no room for all that a query may see,
// it goes in *rounds*: each takes the query's next spans, and its merge starts from the total of the last.
//
// A key or value that is not finite makes NaN of the whole head, for the queries that see it and no others.
#pragma once

#include <algorithm>

#include "device/arrays.h"
#include "device/divisor.h"
#include "device/queue.h"

namespace jax_nvfp4 {

// A warp has registers for the sums of so many features. A longer head is cut into parts: see `parts.cuh`.
constexpr int kLongestWholeHead = 256;

// A step's keys and values take at most 64 KB.
constexpr int step_tokens(int head_dim, int element_bytes) {
  return std::min(64, 32768 / (head_dim * element_bytes));
}

// So do a span's, so that a CTA can hold them all. But the partial results of a head in parts would then be
// half as many bytes as the cache.
constexpr int span_tokens(int head_dim, int element_bytes) {
  if (head_dim > kLongestWholeHead) return 4 * step_tokens(head_dim, element_bytes);
  return std::min(256, 32768 / (head_dim * element_bytes));
}

// The most spans that one query sees, if it sees at most so many tokens of a table of `table_tokens`.
constexpr int most_spans(int head_dim, int element_bytes, int table_tokens, int window) {
  const int span = span_tokens(head_dim, element_bytes);
  const int64_t in_window = (int64_t{window} + span - 2) / span + 1;  // it may start at a span's last token
  return std::min<int64_t>((table_tokens + span - 1) / span, in_window);
}

// A span's result for one query and head: the unnormalized output, then the maximum, the sum, and padding to
// a whole sector of 32 bytes.
constexpr int partial_floats(int head_dim) { return head_dim + 8; }

struct AttentionParams {
  Floats q, out;                             // [sequences, queries, kv_heads * group, head_dim]
  Floats k, v;                               // [pages, page size, kv_heads, head_dim]
  const int32_t* table;                      // [sequences, table_width]
  const int32_t* positions;                  // [sequences, queries]
  const float *k_scale, *v_scale, *q_scale;  // scalars, of which the last may be null
  Floats sinks;     // [kv_heads * group], or absent: logits that join the softmax, with no value
  Floats gate;      // like `q`, or absent: its sigmoid multiplies the result
  float* partials;  // [sequences, queries, kv_heads * group, slots] for decode; or null, for prefill
  float softmax_scale;
  float soft_cap;  // or zero
  int sequences, queries, head_dim;
  Divisor kv_heads, group;  // a group is the query heads of one KV head
  int pages, page_shift, table_width, slots;
  int window;

  // `completed` sets the rest.
  int spans_before, spans;  // of each query's spans: how many the earlier rounds took, and this one may take
  float logit_cap, inverse_logit_cap;  // `soft_cap` for logits in base 2
};

// Sets the fields that the caller does not, for a first round that takes all the spans.
AttentionParams completed(AttentionParams p);

// Calls `work.operator()<HeadDim>()`.
template <class Work>
constexpr void with_head_dim(const AttentionParams& p, Work work) {
  if (p.head_dim == 64) return work.template operator()<64>();
  if (p.head_dim == 128) return work.template operator()<128>();
  if (p.head_dim == 256) return work.template operator()<256>();
  work.template operator()<512>();
}

// With fewer `slots` than `most_spans`, the last of them carries the total between rounds.
void paged_attention(Queue& queue, AttentionParams p);

}  // namespace jax_nvfp4
