#include "attention/attention.h"

#include "geometry.h"
#include "steps/step.h"

namespace jax_nvfp4 {

void run_paged_attention(const Step& step, Queue& queue) {
  constexpr int kLongestContext = 1 << 30;
  AttentionParams p = {};
  p.head_dim = step.integer("head_dim", 64, 256);
  step.require(p.head_dim % 64 == 0 && p.head_dim != 192, "head_dim must be 64, 128 or 256");
  p.kv_heads = Divisor::of(step.integer("kv_heads", 1, 1 << 16));
  p.group = Divisor::of(step.integer("group", 1, 1 << 16));
  p.page_shift = step.integer("page_shift", 4, 30);
  p.table_width = step.integer("table_width", 1, kLongestContext >> p.page_shift);
  p.window = step.integer("window");
  p.softmax_scale = step.real("softmax_scale");

  const int64_t heads = int64_t{p.kv_heads.value} * p.group.value;
  const int64_t tokens = step.rows("positions", 1, INT32_MAX / heads);
  p.sequences = step.rows("page_table", p.table_width, INT32_MAX);
  if (tokens == 0 || p.sequences == 0) return;
  p.queries = tokens / p.sequences;
  p.table =
      static_cast<int32_t*>(step.data("page_table", {Buffer::kI32}, int64_t{p.sequences} * p.table_width, 4));
  p.positions =
      static_cast<int32_t*>(step.data("positions", {Buffer::kI32}, int64_t{p.sequences} * p.queries, 4));
  p.q = step.floats("q", tokens * heads * p.head_dim, 4, true, kAnyFloat);
  p.out = step.floats("out", tokens * heads * p.head_dim, 2);

  const int64_t page = int64_t{p.kv_heads.value} * p.head_dim << p.page_shift;
  p.pages = step.rows("k", page, INT32_MAX >> p.page_shift);
  step.require(p.pages > 0, "the cache has no pages");
  p.k = step.floats("k", p.pages * page, 16, true, {Buffer::kBf16, Buffer::kF16, Buffer::kE4M3});
  p.v = step.floats("v", p.pages * page, 16, true, {step.buffer("k").type});
  p.k_scale = step.scalar("k_scale"), p.v_scale = step.scalar("v_scale"),
  p.q_scale = step.scalar("q_scale", false);

  p.spans = ceil_div(p.table_width << p.page_shift, span_tokens(p.head_dim, bytes_of(p.k.dtype)));
  if (step.has("partials")) {
    p.partials = static_cast<float*>(
        step.data("partials", {Buffer::kF32}, tokens * heads * p.spans * partial_floats(p.head_dim), 8));
  }
  paged_attention(queue, p);
}

}  // namespace jax_nvfp4
