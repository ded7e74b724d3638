#include "attention/attention.h"

#include "ffi/step.h"

namespace jax_nvfp4 {

Operation read_paged_attention(Step& step) {
  constexpr int kLongestContext = 1 << 30;
  AttentionParams p = {};
  p.head_dim = read_head_dim(step);
  p.kv_heads = Divisor::of(step.integer("kv_heads", 1, 1 << 16));
  p.group = Divisor::of(step.integer("group", 1, 1 << 16));
  p.page_shift = step.integer("page_shift", 4, 30);
  p.table_width = step.integer("table_width", 1, kLongestContext >> p.page_shift);
  p.window = step.integer("window");
  p.softmax_scale = step.real("softmax_scale");
  p.soft_cap = step.real("soft_cap");

  // The queries.
  const int64_t heads = int64_t{p.kv_heads.value} * p.group.value;
  const int64_t tokens = step.rows("positions", 1, INT32_MAX / heads);
  const int64_t sequences = step.rows("page_table", p.table_width, INT32_MAX);
  p.sequences = sequences;
  p.queries = sequences ? tokens / sequences : 0;
  p.table = step.array<int32_t>("page_table", {.count = sequences * p.table_width, .types = {Buffer::kI32}});
  p.positions = step.array<int32_t>("positions", {.count = sequences * p.queries, .types = {Buffer::kI32}});
  p.q = step.floats("q", {.count = tokens * heads * p.head_dim, .types = kAnyFloat, .vector = 4});
  p.q_scale = step.scalar("q_scale", /*optional=*/true);
  p.sinks = step.floats("sinks", {.count = heads, .optional = true});
  p.gate = step.floats("gate", {.count = tokens * heads * p.head_dim, .vector = 2, .optional = true});
  p.out = step.floats("out", {.count = tokens * heads * p.head_dim, .vector = 2});

  // The cache.
  const int64_t page = int64_t{p.kv_heads.value} * p.head_dim << p.page_shift;
  p.pages = step.rows("k", page, INT32_MAX >> p.page_shift);
  step.require(p.pages > 0 || tokens == 0, "the cache has no pages");
  p.k = step.floats(
      "k", {.count = p.pages * page, .types = {Buffer::kBf16, Buffer::kF16, Buffer::kE4M3}, .vector = 16});
  p.v = step.floats("v", {.count = p.pages * page, .types = {step.buffer("k").type}, .vector = 16});
  p.k_scale = step.scalar("k_scale");
  p.v_scale = step.scalar("v_scale");

  // Decode's scratch. With too few slots for all the spans, a round needs one for a span and one for the
  // total.
  if (step.has_buffer("partials")) {
    const int64_t slot = tokens * heads * partial_floats(p.head_dim);
    const int spans = most_spans(p.head_dim, bytes_of(p.k.dtype), p.table_width << p.page_shift, p.window);
    p.slots = slot ? step.rows("partials", slot, spans) : spans;
    step.require(p.slots >= std::min(spans, 2), "partials is too small");
    p.partials =
        step.array<float>("partials", {.count = p.slots * slot, .types = {Buffer::kF32}, .vector = 4});
  }
  return {.launch = [=](Queue& queue) { paged_attention(queue, p); },
          .draft = [=](const Gpu&) { return resident::draft_attention(p); }};
}

}  // namespace jax_nvfp4
