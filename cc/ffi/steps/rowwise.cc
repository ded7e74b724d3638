#include "ffi/step.h"
#include "rowwise/logsumexp.h"
#include "rowwise/norm.h"
#include "rowwise/sample.h"

namespace jax_nvfp4 {

Operation read_logsumexp(Step& step) {
  const int length = step.integer("length", 1, 1 << 30);
  const int64_t rows = step.rows("x", length, INT32_MAX);
  const LogSumExpParams p = {.x = step.array<float>("x", {.count = rows * length, .types = {Buffer::kF32}}),
                             .out = step.array<float>("out", {.count = rows, .types = {Buffer::kF32}}),
                             .length = length};
  return {.launch = [=](Queue& queue) { logsumexp(queue, rows, p); }};
}

Operation read_rms_norm(Step& step) {
  const int features = step.integer("features", 1, kLongestNorm), vector = features % 8 ? 1 : 8;
  const int64_t rows = step.rows("x", features, INT32_MAX), count = rows * features;
  const Buffer::Type out_type = step.buffer("out").type;
  const RmsNormParams p = {
      .x = step.floats("x", {.count = count, .vector = vector}),
      .norm = {.gain = step.floats("gain", {.count = features, .vector = vector, .optional = true}),
               .eps = step.real("eps"),
               .inverse_features = 1.0f / features},
      .residual =
          step.floats("residual", {.count = count, .types = {out_type}, .vector = vector, .optional = true}),
      .out = step.floats("out", {.count = count, .vector = vector}),
      .k = features,
      .scale = step.floats("scale", {.count = 1, .optional = true})};
  return {.launch = [=](Queue& queue) { rms_norm(queue, rows, p); },
          .draft = [=](const Gpu&) { return resident::draft_rms_norm(rows, p); }};
}

Operation read_sample(Step& step) {
  const int length = step.integer("length", 1, kLongestSampledRow);
  const int64_t rows = step.rows("logits", length, INT32_MAX);
  const SampleParams p = {
      .logits = step.floats("logits", {.count = rows * length}),
      .seeds = step.array<uint32_t>("seeds", {.count = 2 * rows, .types = {Buffer::kU32}}),
      .positions = step.array<int32_t>("positions", {.count = rows, .types = {Buffer::kI32}}),
      .temperature = step.array<float>("temperature", {.count = rows, .types = {Buffer::kF32}}),
      .top_k = step.array<int32_t>("top_k", {.count = rows, .types = {Buffer::kI32}, .optional = true}),
      .top_p = step.array<float>("top_p", {.count = rows, .types = {Buffer::kF32}, .optional = true}),
      .min_p = step.array<float>("min_p", {.count = rows, .types = {Buffer::kF32}, .optional = true}),
      .tokens = step.array<int32_t>("tokens", {.count = rows, .types = {Buffer::kI32}}),
      .length = length};
  return {.launch = [=](Queue& queue) { sample(queue, rows, p); }};
}

}  // namespace jax_nvfp4
