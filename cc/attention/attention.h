// Causal grouped-query attention over a paged cache.
//
// The context is cut into *spans* at fixed positions, as in flash decoding's split-KV. Each span starts from
// nothing and takes its *steps* in order, by the online softmax. The spans are then merged from left to
// right. What a query cannot see changes no bit of any of that, so its result is the same whichever kernel
// computes it, and whatever shares the call.
//
// A key or value that is not finite makes NaN of the whole head, for the queries that see it and no others.
#pragma once

#include <algorithm>

#include "device/arrays.h"
#include "device/divisor.h"
#include "device/queue.h"

namespace jax_nvfp4 {

constexpr int kStepTokens = 64;

// A CTA holds a whole span's keys and values, in at most 64 KB.
constexpr int span_tokens(int head_dim, int element_bytes) {
  return std::min(256, 32768 / (head_dim * element_bytes));
}

// A span's result for one query and head: the unnormalized output, then the maximum, the sum and padding.
constexpr int partial_floats(int head_dim) { return head_dim + 4; }

struct AttentionParams {
  Floats q, out;                             // [sequences, queries, kv_heads * group, head_dim]
  Floats k, v;                               // [pages, page size, kv_heads, head_dim]
  const int32_t* table;                      // [sequences, table_width]
  const int32_t* positions;                  // [sequences, queries]
  const float *k_scale, *v_scale, *q_scale;  // scalars, of which the last may be null
  Floats sinks;     // [kv_heads * group], or absent: logits that join the softmax, with no value
  float* partials;  // [sequences, queries, kv_heads * group, spans] for decode; or null, for prefill
  float softmax_scale;
  int sequences, queries, head_dim;
  Divisor kv_heads, group;  // a group is the query heads of one KV head
  int pages, page_shift, table_width, spans;
  int window;
};

void paged_attention(Queue& queue, const AttentionParams& p);

}  // namespace jax_nvfp4
