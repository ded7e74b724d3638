// The steps that multiply by a packed weight.
#include "matmul/matmul.h"
#include "steps/step.h"

namespace jax_nvfp4 {
namespace {

// What both operations have. `x` has `rows` rows.
Params read_inputs(const Step& step, int n, int64_t* rows) {
  Params p = {};
  p.n = n, p.k = step.integer("k", 8, kLargestSide);
  step.require(p.k % 8 == 0, "k must be padded to a multiple of 8");
  step.require(int64_t{p.n} * p.k <= kLargestWeight, "the weight has more than 2^38 elements");
  *rows = step.rows("x", p.k);
  p.x = step.floats("x", *rows * p.k, 8);
  if (step.has("norm")) {
    p.norm = {step.floats("norm", p.k, 4), step.real("eps"),
              1.0f / step.integer("features", 1, kLongestNorm)};
  }
  return p;
}

Matrix read_matrix(const Step& step, const std::string& prefix, const Variant& variant, int n, int k,
                   int together) {
  const int64_t words =
      int64_t{ceil_div(n, kBlockN)} * ceil_div(k, kChunkK) * kTilesPerBlock * variant.tile_bytes / 4;
  const bool per_output = step.buffer(prefix + "scale").count > 1;
  return {static_cast<const uint8_t*>(step.data(prefix + "packed", {Buffer::kU32}, words, 16)),
          static_cast<const float*>(
              step.data(prefix + "scale", {Buffer::kF32}, per_output ? n : 1, per_output ? 4 * together : 4)),
          per_output};
}

Scratch read_scratch(const Step& step, const Variant& variant, const Params& p, int64_t rows) {
  return {p.norm.gain ? step.data("normalized", {Buffer::kBf16}, rows * p.k, 16) : nullptr,
          variant.activation_terms == 2 ? step.data("terms", {Buffer::kBf16}, 2 * rows * p.k, 16) : nullptr,
          nullptr};
}

}  // namespace

void run_matmul(const Step& step, Queue& queue) {
  int64_t rows;
  Params p = read_inputs(step, step.integer("n", 1, kLargestSide), &rows);
  const Format& format = find_format(step.text("format"));
  p.w = read_matrix(step, "", format[p], p.n, p.k, 1);
  p.bias = step.floats("bias", p.n, 1, false);
  p.swiglu = step.integer("swiglu", 0, p.n % 2 == 0 && !step.has("residual"));
  const int together = p.swiglu || p.n % 2 ? 1 : 2;
  p.out = step.floats("out", rows * (p.n >> p.swiglu), together);
  p.residual = step.floats("residual", rows * p.n, together, false, {step.buffer("out").type}).data;
  matmul(queue, format, rows, p, read_scratch(step, format[p], p, rows));
}

void run_fused_qkv(const Step& step, Queue& queue) {
  const std::string kinds[] = {"q", "k", "v"};
  Heads heads = {};
  heads.head_dim = step.integer("head_dim", 64, 256);
  step.require(heads.head_dim % 64 == 0 && heads.head_dim != 192, "head_dim must be 64, 128 or 256");
  const int q_width = heads.head_dim * step.integer("q_heads", 1, 1 << 16);
  const int kv_width = heads.head_dim * step.integer("kv_heads", 1, 1 << 16);
  const int widths[] = {q_width, kv_width, kv_width};
  for (int kind = 0; kind < 3; ++kind) heads.first[kind + 1] = heads.first[kind] + widths[kind];
  const int n = heads.first[3];

  const int64_t rows = step.rows("slots", 1);
  heads.slot_words = step.buffer("slots").type == Buffer::kI64 ? 2 : 1;
  heads.slots = static_cast<uint32_t*>(step.data("slots", {Buffer::kI32, Buffer::kI64}, rows, 4));
  heads.capacity = step.rows("k_out", kv_width, INT32_MAX);
  heads.eps = step.real("eps"), heads.mean = 1.0f / heads.head_dim;
  if (step.has("cos")) {
    heads.cos = static_cast<float*>(step.data("cos", {Buffer::kF32}, rows * heads.head_dim / 2, 16));
    heads.sin = static_cast<float*>(step.data("sin", {Buffer::kF32}, rows * heads.head_dim / 2, 16));
  }
  for (int kind = 0; kind < 3; ++kind) {
    heads.out[kind] =
        step.floats(kinds[kind] + "_out", (kind ? heads.capacity : rows) * widths[kind], 4, true, kAnyFloat);
    heads.divisor[kind] = step.scalar(kinds[kind] + "_scale", false);
    heads.gain[kind] = step.floats(kinds[kind] + "_norm", heads.head_dim, 4, false);
  }

  if (!step.has("x")) {
    Projections projections;
    for (int kind = 0; kind < 3; ++kind) {
      projections.values[kind] =
          static_cast<float*>(step.data(kinds[kind] + "_projected", {Buffer::kF32}, rows * widths[kind], 16));
      projections.pitch[kind] = widths[kind];
    }
    return finish_heads(queue, rows, projections, heads);
  }

  int64_t x_rows;
  Params p = read_inputs(step, n, &x_rows);
  step.require(x_rows == rows, "x and slots differ in rows");
  p.bias = step.floats("bias", n, 4, false);
  const Format& format = find_format(step.text("format"));
  const Variant& variant = format[p];
  heads.joined = step.has("packed");
  for (int kind = 0; kind < 3; ++kind) {
    Matrix& w = heads.w[kind];
    if (heads.joined) {
      w = read_matrix(step, "", variant, n, p.k, 4);
      w.packed += int64_t{heads.first[kind] / kTileN} * ceil_div(p.k, kChunkK) * variant.tile_bytes;
      w.scale += w.scale_per_output * heads.first[kind];
    } else {
      w = read_matrix(step, "w" + kinds[kind] + "_", variant, widths[kind], p.k, 4);
    }
  }
  Scratch scratch = read_scratch(step, variant, p, rows);
  scratch.projected = static_cast<float*>(
      step.data("projected", {Buffer::kF32}, std::min<int64_t>(rows, kProjectedRows) * n, 16));
  fused_qkv(queue, format, rows, p, heads, scratch);
}

}  // namespace jax_nvfp4
