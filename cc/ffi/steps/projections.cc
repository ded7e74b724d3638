// The steps that multiply by a packed weight.
#include "ffi/steps/weights.h"
#include "matmul/heads.h"

namespace jax_nvfp4 {
namespace {

const std::string kProjectionNames[] = {"q", "k", "v"};

// The activations, their norm and the addend, which both operations have.
MatmulParams read_activations(Step& step, int n, int64_t& rows) {
  MatmulParams p = read_sides(step, n);
  rows = step.rows("x", p.k);
  p.addend = step.floats("addend", {.count = rows * n, .optional = true});
  p.addend_pitch = n;
  p.x = step.floats("x", {.count = rows * p.k, .vector = 8});
  if (step.has_buffer("norm")) {
    p.norm = {.gain = step.floats("norm", {.count = p.k, .vector = 4}),
              .eps = step.real("norm_eps"),
              .inverse_features = 1.0f / step.integer("norm_features", 1, kLongestNorm)};
  }
  return p;
}

Scratch read_scratch(Step& step, const Variant& variant, const MatmulParams& p, int64_t rows) {
  const auto halves = [&](std::string_view name, int64_t count) {
    return step.array<void>(name, {.count = count, .types = {Buffer::kBf16}, .vector = 8});
  };
  return {.normalized = p.norm.gain ? halves("normalized", rows * p.k) : nullptr,
          .terms = variant.activation_terms == 2 ? halves("terms", 2 * rows * p.k) : nullptr};
}

// All but the weights and RoPE.
Heads read_heads(Step& step, int64_t rows) {
  Heads heads = {.head_dim = read_head_dim(step), .eps = step.real("eps")};
  heads.inverse_head_dim = 1.0f / heads.head_dim;
  const int q_outputs = heads.head_dim * step.integer("q_heads", 1, 1 << 16);
  const int kv_outputs = heads.head_dim * step.integer("kv_heads", 1, 1 << 16);
  heads.first_output[kKey] = q_outputs;
  heads.first_output[kValue] = q_outputs + kv_outputs;
  heads.first_output[3] = q_outputs + 2 * kv_outputs;

  heads.slot_words = step.buffer("slots").type == Buffer::kI64 ? 2 : 1;
  heads.slots = step.array<uint32_t>("slots", {.count = rows, .types = {Buffer::kI32, Buffer::kI64}});
  heads.capacity = step.rows("k_out", kv_outputs, INT32_MAX);
  for (int projection : {kQuery, kKey, kValue}) {
    const std::string& name = kProjectionNames[projection];
    const int64_t count = (projection == kQuery ? rows : heads.capacity) * heads.outputs_of(projection);
    heads.out[projection] = step.floats(name + "_out", {.count = count, .types = kAnyFloat, .vector = 4});
    heads.divisor[projection] = step.scalar(name + "_scale", /*optional=*/true);
    if (step.flag("has_" + name + "_norm")) {
      const Floats gain =
          step.floats(name + "_norm", {.count = heads.head_dim, .vector = 4, .optional = true});
      heads.gain[projection] = gain ? gain : kUnitGains;
    }
    if (projection != kQuery) step.updates(name, name + "_out");
  }
  return heads;
}

// It returns the angles of a row.
int read_rope(Step& step, int64_t rows, Heads& heads) {
  if (!step.has_buffer("cos")) return heads.head_dim / 2;
  const int angles = step.integer("angles", 4, heads.head_dim / 2);
  step.require(angles % 4 == 0, "angles must be a multiple of 4");
  heads.cos = step.array<float>("cos", {.count = rows * angles, .types = {Buffer::kF32}, .vector = 4});
  heads.sin = step.array<float>("sin", {.count = rows * angles, .types = {Buffer::kF32}, .vector = 4});
  return angles;
}

Projected read_projected(Step& step, const Heads& heads, int64_t rows) {
  Projected projected;
  for (int projection : {kQuery, kKey, kValue}) {
    const int outputs = heads.outputs_of(projection);
    projected.values[projection] =
        step.array<float>(kProjectionNames[projection] + "_projected",
                          {.count = rows * outputs, .types = {Buffer::kF32}, .vector = 4});
    projected.pitch[projection] = outputs;
  }
  return projected;
}

// The three weights, or the parts of the joined one.
void read_head_weights(Step& step, const Variant& variant, int k, Heads& heads) {
  heads.joined = step.has_buffer("packed");
  for (int projection : {kQuery, kKey, kValue}) {
    Weight& w = heads.w[projection];
    if (heads.joined) {
      const int first = heads.first_output[projection];
      w = read_weight(step, "", variant, {.n = heads.first_output[3], .k = k, .scale_vector = 4});
      w.packed += variant.traits.is_float32()
                      ? int64_t{first} * w.row_length * sizeof(float)
                      : int64_t{first / kTileN} * ceil_div(k, kChunkK) * variant.traits.tile_bytes;
      if (w.scale_per_output) w.scale += first;
    } else {
      w = read_weight(step, "w" + kProjectionNames[projection] + "_", variant,
                      {.n = heads.outputs_of(projection), .k = k, .scale_vector = 4});
    }
  }
}

}  // namespace

Operation read_matmul(Step& step) {
  int64_t rows;
  MatmulParams p = read_activations(step, step.integer("n", 1, kLargestSide), rows);
  const Format& format = find_format(step.text("format"));
  const Variant& variant = format.variant_for(p);
  p.w = read_weight(step, "", variant, {.n = p.n, .k = p.k});
  p.bias = step.floats("bias", {.count = p.n, .optional = true});
  p.glu = read_glu(step, p.n);

  const int64_t count = rows * results_of(p.n, p.glu);
  const int vector = p.glu == Glu::kNone && p.n % 2 == 0 ? 2 : 1;
  p.out = step.floats("out", {.count = count, .vector = vector});
  p.residual = step.array<void>(
      "residual", {.count = count, .types = {step.buffer("out").type}, .vector = vector, .optional = true});
  const Scratch scratch = read_scratch(step, variant, p, rows);
  return {.launch = [=, &format](Queue& queue) { matmul(queue, format, rows, p, scratch); },
          .draft =
              [=, &format](const Gpu& gpu) { return resident::draft_matmul(gpu, format, rows, p, scratch); }};
}

Operation read_fused_qkv(Step& step) {
  const int64_t rows = step.rows("slots", 1);
  Heads heads = read_heads(step, rows);
  const int angles = read_rope(step, rows, heads);
  const bool are_plain = are_plain_heads(heads.head_dim, angles);
  if (!step.has_buffer("x")) {
    const Projected projected = read_projected(step, heads, rows);
    const auto launch = [=](Queue& queue) {
      if (!are_plain) return finish_any_heads(queue, rows, projected, heads, angles);
      finish_heads(queue, rows, projected, heads);
    };
    return {.launch = launch,
            .draft = [=](const Gpu&) { return resident::draft_heads(rows, projected, heads, angles); }};
  }

  int64_t x_rows;
  MatmulParams p = read_activations(step, heads.first_output[3], x_rows);
  step.require(x_rows == rows, "x and slots differ in rows");
  p.bias = step.floats("bias", {.count = p.n, .vector = 4, .optional = true});
  const Format& format = find_format(step.text("format"));
  const Variant& variant = format.variant_for(p);
  read_head_weights(step, variant, p.k, heads);
  Scratch scratch = read_scratch(step, variant, p, rows);
  scratch.projected = step.array<float>(
      "projected",
      {.count = std::min<int64_t>(rows, kProjectedRows) * p.n, .types = {Buffer::kF32}, .vector = 4});
  const auto launch = [=, &format](Queue& queue) {
    if (!are_plain) return project_any_heads(queue, format, rows, p, heads, angles, scratch);
    fused_qkv(queue, format, rows, p, heads, scratch);
  };
  const auto draft = [=, &format](const Gpu& gpu) {
    return resident::draft_fused_qkv(gpu, format, rows, p, heads, angles, scratch);
  };
  return {.launch = launch, .draft = draft};
}

}  // namespace jax_nvfp4
