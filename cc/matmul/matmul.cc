// From a call of any size to plans.
#include "matmul/matmul.h"

#include <string>

namespace jax_nvfp4 {
namespace {

constexpr int64_t kSlab = 32768;  // rows per launch: a grid's y stops at 65,535

Params from_row(Params p, int64_t row) {
  const int64_t first = row * (p.n >> p.swiglu);
  p.x = p.x.from(row * p.k);
  p.residual = Floats{const_cast<void*>(p.residual), p.out.dtype}.from(first).data;
  p.out = p.out.from(first);
  return p;
}

Heads from_row(Heads heads, int64_t row) {
  heads.out[0] = heads.out[0].from(row * heads.first[1]);
  if (heads.cos) heads.cos += row * heads.head_dim / 2, heads.sin += row * heads.head_dim / 2;
  heads.slots += row * heads.slot_words;
  return heads;
}

void multiply(Queue& queue, const Variant& variant, int segments, int rows, const Params& p,
              const Scratch& scratch) {
  const Problem problem = problem_of(queue, variant, rows, p, nullptr);
  launch_plan(queue, variant, choose_plan(problem, queue.gpu, segments).value(), rows, p, nullptr, scratch);
}

// The projection, and then the epilogue. The bits are those of the fused kernels.
void project_and_finish(Queue& queue, const Variant& variant, int segments, int rows, const Params& p,
                        const Heads& heads, const Scratch& scratch) {
  Projections projections;
  for (int kind = 0, count; kind < 3; kind += count) {
    count = heads.joined ? 3 : 1;
    Params one = p;
    one.w = heads.w[kind];
    one.n = heads.first[kind + count] - heads.first[kind];
    one.bias = p.bias.from(heads.first[kind]);
    float* const out = scratch.projected + int64_t{rows} * heads.first[kind];
    one.out = {out, Dtype::kF32};
    multiply(queue, variant, segments, rows, one, scratch);
    for (int i = kind; i < kind + count; ++i) {
      projections.values[i] = out + heads.first[i] - heads.first[kind], projections.pitch[i] = one.n;
    }
  }
  launch_heads(queue, rows, projections, heads);
}

}  // namespace

const Format& find_format(std::string_view name) {
  static const std::vector<Format> families[] = {fp4_formats(), float_formats(), k_quant_formats(),
                                                 small_block_formats(), nonlinear_formats()};
  for (const auto& family : families) {
    for (const Format& format : family) {
      if (format.name == name) return format;
    }
  }
  throw std::invalid_argument("this build has no format '" + std::string(name) + "'");
}

void matmul(Queue& queue, const Format& format, int64_t rows, const Params& p, const Scratch& scratch) {
  const int segments = choose_segments(p.n, p.k, format[p].tile_bytes);
  for (int64_t row = 0; row < rows; row += kSlab) {
    multiply(queue, format[p], segments, std::min(rows - row, kSlab), from_row(p, row), scratch);
  }
}

void fused_qkv(Queue& queue, const Format& format, int64_t rows, const Params& p, const Heads& heads,
               const Scratch& scratch) {
  const Variant& variant = format[p];
  const int segments = choose_segments(p.n, p.k, variant.tile_bytes);
  for (int64_t row = 0, count; row < rows; row += count) {
    count = std::min(rows - row, kSlab);
    const Heads own = from_row(heads, row);
    const Problem problem = problem_of(queue, variant, count, p, &heads);
    if (const auto plan = variant.finishes_heads ? choose_plan(problem, queue.gpu, segments) : std::nullopt) {
      launch_plan(queue, variant, *plan, count, from_row(p, row), &own, scratch);
    } else {
      count = std::min<int64_t>(count, kProjectedRows);
      project_and_finish(queue, variant, segments, count, from_row(p, row), own, scratch);
    }
  }
}

void finish_heads(Queue& queue, int64_t rows, Projections projections, const Heads& heads) {
  for (int64_t row = 0; row < rows; row += kSlab) {
    launch_heads(queue, std::min(rows - row, kSlab), projections, from_row(heads, row));
    for (int kind = 0; kind < 3; ++kind) projections.values[kind] += kSlab * projections.pitch[kind];
  }
}

}  // namespace jax_nvfp4
