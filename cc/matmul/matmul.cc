// From a call of any size to products that fit a grid, and their plans.
#include "matmul/matmul.h"

#include <string>

#include "matmul/float32.h"

namespace jax_nvfp4 {
namespace {

MatmulParams from_row(MatmulParams p, int64_t row) {
  const int64_t first_result = row * results_of(p.n, p.glu);
  p.x = p.x.from(row * p.k);
  p.residual = Floats{const_cast<void*>(p.residual), p.out.dtype}.from(first_result).data;
  p.out = p.out.from(first_result);
  p.addend = p.addend.from(row * p.addend_pitch);
  return p;
}

Heads from_row(Heads heads, int64_t row) {
  heads.out[kQuery] = heads.out[kQuery].from(row * heads.outputs_of(kQuery));
  if (heads.cos) {
    heads.cos += row * heads.head_dim / 2;
    heads.sin += row * heads.head_dim / 2;
  }
  heads.slots += row * heads.slot_words;
  return heads;
}

int count_segments(const Variant& variant, const MatmulParams& p) {
  return variant.traits.is_float32() ? 1 : jax_nvfp4::count_segments(p.n, p.k, variant.traits.tile_bytes);
}

void multiply(Queue& queue, const Product& product, int segments) {
  if (product.variant.traits.is_float32()) {
    MatmulParams p = product.params;
    p.x = prepare_activations(queue, p, product.rows, product.scratch);
    return multiply_float32(queue, product.rows, p);
  }
  launch_plan(queue, product, choose_plan(problem_of(queue, product), queue.gpu, segments).value());
}

// Plain products into scratch, and then the heads' epilogue. The bits are those of the fused kernels.
void project_then_finish(Queue& queue, const Product& whole, int segments) {
  const Heads& heads = *whole.heads;
  const int at_once = heads.joined ? 3 : 1;  // projections
  Projected projected;
  for (int first = kQuery; first <= kValue; first += at_once) {
    const int first_output = heads.first_output[first];
    float* const out = whole.scratch.projected + int64_t{whole.rows} * first_output;
    Product part = whole;
    part.heads = nullptr;
    part.params.w = heads.w[first];
    part.params.n = heads.first_output[first + at_once] - first_output;
    part.params.bias = whole.params.bias.from(first_output);
    part.params.addend = whole.params.addend.from(first_output);
    part.params.out = {out, Dtype::kF32};
    multiply(queue, part, segments);
    for (int projection = first; projection < first + at_once; ++projection) {
      projected.values[projection] = out + heads.first_output[projection] - first_output;
      projected.pitch[projection] = part.params.n;
    }
  }
  launch_heads(queue, whole.rows, projected, heads);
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

void matmul(Queue& queue, const Format& format, int64_t rows, const MatmulParams& p, const Scratch& scratch) {
  const Variant& variant = format.variant_for(p);
  const int segments = count_segments(variant, p);
  for (int64_t row = 0; row < rows; row += kSlabRows) {
    const int count = std::min(rows - row, kSlabRows);
    multiply(queue, {.variant = variant, .rows = count, .params = from_row(p, row), .scratch = scratch},
             segments);
  }
}

void fused_qkv(Queue& queue, const Format& format, int64_t rows, const MatmulParams& p, const Heads& heads,
               const Scratch& scratch) {
  const Variant& variant = format.variant_for(p);
  const int segments = count_segments(variant, p);
  for (int64_t row = 0; row < rows;) {
    const Heads own_heads = from_row(heads, row);
    Product product = {.variant = variant,
                       .rows = int(std::min(rows - row, kSlabRows)),
                       .params = from_row(p, row),
                       .scratch = scratch,
                       .heads = &own_heads};
    std::optional<Plan> fused;
    if (variant.fuses_heads && !p.addend)
      fused = choose_plan(problem_of(queue, product), queue.gpu, segments);
    if (fused) {
      launch_plan(queue, product, *fused);
    } else {
      product.rows = std::min(product.rows, kProjectedRows);
      project_then_finish(queue, product, segments);
    }
    row += product.rows;
  }
}

void finish_heads(Queue& queue, int64_t rows, Projected projected, const Heads& heads) {
  for (int64_t row = 0; row < rows; row += kSlabRows) {
    launch_heads(queue, std::min(rows - row, kSlabRows), projected, from_row(heads, row));
    for (int projection : {kQuery, kKey, kValue}) {
      projected.values[projection] += kSlabRows * projected.pitch[projection];
    }
  }
}

}  // namespace jax_nvfp4
