// The matmul kernels, as plain C++ sees them: no XLA and no Python.
#pragma once

#include <string_view>
#include <vector>

#include "device/queue.h"
#include "matmul/plan.h"

namespace jax_nvfp4 {

namespace experts {
enum class Size : int;
}

// One format's kernels for one type of activations.
struct Variant {
  FormatTraits traits;
  int policy;                                      // its index in `Policies`
  float rescale;                                   // its `kRescale`
  int activation_terms;                            // 2 where the activations first become pairs of bfloat16
  bool fuses_heads;                                // whether it has kernels with `fused_qkv`'s epilogue
  const void* (*kernel)(const Plan&, bool heads);  // null for a tiling that is not built
  const void* (*expert_kernel)(experts::Size);
  const void* slot_kernel;
  void (*decode)(const void* tile, float* values);  // the kernels' decoder, on the host: [16, 128]
};

struct Format {
  std::string_view name;
  Variant variants[3];  // by the activations' `Dtype`

  const Variant& variant_for(Dtype activations) const { return variants[static_cast<int>(activations)]; }
  const Variant& variant_for(const MatmulParams& p) const {
    return variant_for(p.norm.gain ? normalized_dtype(p.x.dtype) : p.x.dtype);
  }
};

// It throws for an unknown name.
const Format& find_format(std::string_view name);

// Each is a file in `instances/`, so that they compile in parallel.
std::vector<Format> fp4_formats();
std::vector<Format> float_formats();
std::vector<Format> k_quant_formats();
std::vector<Format> small_block_formats();
std::vector<Format> nonlinear_formats();

constexpr int64_t kSlabRows = 32768;  // per launch: a grid's y stops at 65,535

// `fused_qkv` without a fused kernel projects so many rows at a time.
constexpr int kProjectedRows = 1024;

struct Scratch {
  void* normalized;  // 16-bit [rows, k], with a norm
  void* terms;       // bfloat16 [2 * rows, k], with two activation terms
  float* projected;  // [min(rows, kProjectedRows), n], for `fused_qkv`
};

// Those of `split_k.h`; or one, for a float32 weight.
int count_segments(const Variant& variant, const MatmulParams& p);

// `fused_qkv`'s product as plain ones, one for each weight, and where in `scratch` they leave Q, K and V.
struct Projections {
  std::vector<MatmulParams> products;
  Projected projected;
};

Projections split_projections(const MatmulParams& p, const Heads& heads, int rows, float* scratch);

// Whole operations, of any number of rows.

void matmul(Queue& queue, const Format& format, int64_t rows, const MatmulParams& p, const Scratch& scratch);

// `p.w` and `p.out` are not read.
void fused_qkv(Queue& queue, const Format& format, int64_t rows, const MatmulParams& p, const Heads& heads,
               const Scratch& scratch);

// `fused_qkv`'s epilogue alone.
void finish_heads(Queue& queue, int64_t rows, Projected projected, const Heads& heads);

// Single launches, of which those operations are made.

// A product that fits one grid.
struct Product {
  const Variant& variant;
  int rows;
  MatmulParams params;
  Scratch scratch;
  const Heads* heads = nullptr;     // for `fused_qkv`'s epilogue
  const RowTile* listed = nullptr;  // for a grouped GEMM, which has no heads: see `scheduler.h`
  int listed_row_tiles = 0;
};

Problem problem_of(const Queue& queue, const Product& product);

// Launches what the matmul kernel does not do by itself, and returns what it is then to read.
Floats prepare_activations(Queue& queue, const MatmulParams& p, int rows, const Scratch& scratch);

// The kernel of `plan`, after any that prepare its activations.
void launch_plan(Queue& queue, const Product& product, const Plan& plan);

void launch_heads(Queue& queue, int rows, const Projected& projected, const Heads& heads);

}  // namespace jax_nvfp4
