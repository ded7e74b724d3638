// The steps of a mixture of experts.
#include "experts/experts.h"

#include <numeric>

#include "ffi/steps/weights.h"
#include "rowwise/route.h"

namespace jax_nvfp4 {

Operation read_route(Step& step) {
  const int shared = step.integer("shared", 0, 1 << 29),
            experts = step.integer("experts", shared ? 0 : 1, 1 << 30);
  const int top_k = step.integer("top_k", experts ? 1 : 0, experts);
  const int64_t rows = step.rows("logits", experts + shared, 1 << 30), slots = rows * (top_k + shared);
  const RouteParams p = {.logits = step.floats("logits", {.count = rows * (experts + shared)}),
                         .ids = step.array<int32_t>("ids", {.count = slots, .types = {Buffer::kI32}}),
                         .gates = step.array<float>("gates", {.count = slots, .types = {Buffer::kF32}}),
                         .rows = int(rows),
                         .experts = experts,
                         .top_k = top_k,
                         .shared = shared,
                         .normalize = step.flag("normalize")};
  return {.launch = [=](Queue& queue) { route(queue, p); },
          .draft = [=](const Gpu&) { return resident::draft_route(p); }};
}

Operation read_expert_matmul(Step& step) {
  // The routing.
  const int experts = step.integer("experts", 1, experts::kMostExperts), top_k = step.integer("top_k");
  const int64_t tokens = step.rows("ids", top_k, experts::kMostSlots / top_k), slots = tokens * top_k;
  experts::Call call = {
      .routing = {.ids = step.array<int32_t>("ids", {.count = slots, .types = {Buffer::kI32}}),
                  .slots = int(slots),
                  .experts = experts,
                  .slots_per_input = Divisor::of(step.flag("shared_input") ? top_k : 1)},
      .top_k = top_k,
      .gates = step.floats("gates", {.count = slots, .optional = true})};

  // The product.
  MatmulParams& p = call.params;
  p = read_sides(step, step.integer("n", 1, INT32_MAX / experts));
  const int64_t inputs = slots / call.routing.slots_per_input.value * p.k;
  p.x = step.floats("x", {.count = inputs, .vector = 8});
  const Format& format = find_format(step.text("format"));
  const Variant& variant = format.variant_for(p);
  p.w = read_weight(step, "", variant, {.n = p.n, .k = p.k, .stack = experts});
  p.bias = step.floats("bias", {.count = int64_t{experts} * p.n, .optional = true});
  p.glu = read_glu(step, p.n);

  // The results and the scratch.
  const int results = results_of(p.n, p.glu), vector = std::gcd(results, 4);
  const int64_t count = (step.has_buffer("gates") ? tokens : slots) * results;
  p.out = step.floats("out", {.count = count, .vector = vector});
  p.residual = step.array<void>(
      "residual", {.count = count, .types = {step.buffer("out").type}, .vector = vector, .optional = true});
  call.groups = step.array<int32_t>(
      "groups", {.count = experts::group_words(slots), .types = {Buffer::kI32}, .vector = 4});
  if (variant.activation_terms == 2) {
    call.terms = step.array<void>("terms", {.count = 2 * inputs, .types = {Buffer::kBf16}, .vector = 8});
  }
  if (step.has_buffer("gates") || step.has_buffer("residual")) {
    call.products =
        step.array<float>("products", {.count = slots * results, .types = {Buffer::kF32}, .vector = 4});
  }
  return {.launch = [=, &format](Queue& queue) { experts::expert_matmul(queue, format, call); },
          .draft = [=, &format](const Gpu& gpu) { return resident::draft_expert_matmul(gpu, format, call); }};
}

}  // namespace jax_nvfp4
