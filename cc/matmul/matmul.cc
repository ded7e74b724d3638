// From a call of any size to products that fit a grid, and their plans.
#include "matmul/matmul.h"

#include <string>

#include "matmul/float32.h"
#include "matmul/low_rank.h"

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

void multiply(Queue& queue, const Product& product, int segments) {
  if (product.variant.traits.is_float32()) {
    MatmulParams p = product.params;
    p.x = prepare_activations(queue, p, product.rows, product.scratch);
    return multiply_float32(queue, product.rows, p);
  }
  if (is_low_rank(product)) return multiply_low_rank(queue, product);
  launch_plan(queue, product, choose_plan(problem_of(queue, product), queue.gpu, segments).value());
}

// Plain products into scratch, and then the heads' epilogue. The bits are those of the fused kernels.
void project_then_finish(Queue& queue, const Product& whole, int segments) {
  const auto [products, projected] =
      split_projections(whole.params, *whole.heads, whole.rows, whole.scratch.projected);
  for (const MatmulParams& p : products) {
    multiply(queue, {.variant = whole.variant, .rows = whole.rows, .params = p, .scratch = whole.scratch},
             segments);
  }
  launch_heads(queue, whole.rows, projected, *whole.heads);
}

// If so, as in Gemma's global layers, one product serves both.
bool projects_v_as_k(const MatmulParams& p, const Heads& heads) {
  const Weight &k = heads.w[kKey], &v = heads.w[kValue];
  return k.packed == v.packed && k.scale == v.scale && k.scale_per_output == v.scale_per_output && !p.bias &&
         !p.addend;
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

int count_segments(const Variant& variant, const MatmulParams& p) {
  return variant.traits.is_float32() ? 1 : jax_nvfp4::count_segments(p.n, p.k, variant.traits.tile_bytes);
}

Projections split_projections(const MatmulParams& p, const Heads& heads, int rows, float* scratch) {
  const int at_once = heads.joined ? 3 : 1;  // projections
  Projections all;
  Projected& projected = all.projected;
  for (int first = kQuery; first <= kValue; first += at_once) {
    if (first == kValue && projects_v_as_k(p, heads)) {
      projected.values[kValue] = projected.values[kKey];
      projected.pitch[kValue] = projected.pitch[kKey];
      break;
    }
    const int first_output = heads.first_output[first];
    float* const out = scratch + int64_t{rows} * first_output;
    MatmulParams& part = all.products.emplace_back(p);
    part.w = heads.w[first];
    part.n = heads.first_output[first + at_once] - first_output;
    part.bias = p.bias.from(first_output);
    part.addend = p.addend.from(first_output);
    part.out = {out, Dtype::kF32};
    for (int projection = first; projection < first + at_once; ++projection) {
      projected.values[projection] = out + heads.first_output[projection] - first_output;
      projected.pitch[projection] = part.n;
    }
  }
  return all;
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
