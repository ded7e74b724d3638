// The matmul kernels, as plain C++ sees them: no XLA and no Python.
#pragma once

#include <string_view>
#include <vector>

#include "plan.h"
#include "queue.h"

namespace jax_nvfp4 {

// One format's kernels for one type of activations.
struct Variant {
  int tile_bytes;
  bool grouped, heavy;
  int activation_terms;                             // 2 where the activations first become pairs of bfloat16
  bool finishes_heads;                              // whether it has kernels with `fused_qkv`'s epilogue
  const void* (*kernel)(const Plan&, bool heads);   // null for a tiling that is not built
  void (*decode)(const void* tile, float* values);  // the kernels' decoder, on the host: [16, 128]
};

struct Format {
  std::string_view name;
  Variant variants[3];

  const Variant& operator[](Dtype activations) const { return variants[static_cast<int>(activations)]; }
  const Variant& operator[](const Params& p) const {
    return (*this)[p.norm.gain ? normalized_dtype(p.x.dtype) : p.x.dtype];
  }
};

// It throws for an unknown name.
const Format& find_format(std::string_view name);

constexpr Problem problem_of(const Variant& variant, int rows, int n, int k, bool norm = false,
                             int head_dim = 0, bool boxed = true) {
  return {n,
          k,
          rows * variant.activation_terms,
          variant.activation_terms == 2,
          variant.tile_bytes,
          variant.grouped,
          variant.heavy,
          norm,
          head_dim,
          boxed && variant.activation_terms == 1 && !head_dim};
}

// Whether the outputs are of the MMA's type, and they and the residual have rows that the copy engine takes.
inline bool has_boxed_outputs(const Params& p) {
  const uintptr_t bytes = uintptr_t(p.out.data) | uintptr_t(p.residual) | 2 * (p.n >> p.swiglu);
  return p.out.dtype == normalized_dtype(p.x.dtype) && bytes % 16 == 0;
}

// After another of our kernels, a launch for the norm costs less than the norm inside: the weights arrive
// meanwhile.
inline Problem problem_of(const Queue& queue, const Variant& variant, int rows, const Params& p,
                          const Heads* heads) {
  return problem_of(variant, rows, p.n, p.k, p.norm.gain && !queue.overlaps(), heads ? heads->head_dim : 0,
                    has_boxed_outputs(p));
}

struct Scratch {
  void* normalized;  // 16-bit [rows, k], with a norm
  void* terms;       // bfloat16 [2 * rows, k], with two activation terms
  float* projected;  // [min(rows, kProjectedRows), n], for `fused_qkv`
};

constexpr int kProjectedRows = 1024;

void matmul(Queue& queue, const Format& format, int64_t rows, const Params& p, const Scratch& scratch);

// `p.w` and `p.out` are not read.
void fused_qkv(Queue& queue, const Format& format, int64_t rows, const Params& p, const Heads& heads,
               const Scratch& scratch);

// Q, K and V that are already projected: float32 rows, `pitch` apart.
struct Projections {
  const float* values[3];
  int pitch[3];
};

// `fused_qkv`'s epilogue alone.
void finish_heads(Queue& queue, int64_t rows, Projections projections, const Heads& heads);

// One launch under a given plan, after any that prepare its activations. `heads` may be null.
void launch_plan(Queue& queue, const Variant& variant, const Plan& plan, int rows, Params p,
                 const Heads* heads, const Scratch& scratch);

void launch_heads(Queue& queue, int rows, const Projections& projections, const Heads& heads);

// Each is a file in `instances/`, so that they compile in parallel.
std::vector<Format> fp4_formats();
std::vector<Format> float_formats();
std::vector<Format> k_quant_formats();
std::vector<Format> small_block_formats();
std::vector<Format> nonlinear_formats();

}  // namespace jax_nvfp4
