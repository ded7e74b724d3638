// The matmul kernels, as plain C++ sees them: no XLA and no Python.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string_view>
#include <vector>

#include "plan.h"

namespace jax_nvfp4 {

// One format's kernels for one type of activations.
struct Variant {
  int tile_bytes;
  bool grouped;
  int activation_terms;                             // 2 where the activations first become pairs of bfloat16
  const void* (*kernel)(const Plan&);               // null for a tiling that is not built
  void (*decode)(const void* tile, float* values);  // the kernels' decoder, on the host: [16, 128]
};

struct Format {
  std::string_view name;
  Variant variants[3];

  const Variant& operator[](Dtype activations) const { return variants[static_cast<int>(activations)]; }
};

// Null for an unknown name.
const Format* find_format(std::string_view name);

constexpr Problem problem_of(const Variant& variant, int rows, int n, int k) {
  return {n,
          k,
          rows * variant.activation_terms,
          variant.activation_terms == 2,
          variant.tile_bytes,
          variant.grouped};
}

// The current device, and what the code loaded for it can do.
cudaError_t current_gpu(Gpu* gpu);

// Multiplies `p.x`, which is `[rows, k]` of `x_dtype`, and sets `p.columns` and `p.source` itself. With two
// activation terms, `scratch` is bfloat16 `[2 * rows, k]`.
cudaError_t matmul(const Format& format, Dtype x_dtype, int64_t rows, Params p, void* scratch,
                   cudaStream_t stream);

// The same under a given plan, for at most 65,535 blocks of columns.
cudaError_t matmul(const Variant& variant, const Plan& plan, const Gpu& gpu, Dtype x_dtype, int rows,
                   Params p, void* scratch, cudaStream_t stream);

// Each is a file in `instances/`, so that they compile in parallel.
std::vector<Format> fp4_formats();
std::vector<Format> float_formats();
std::vector<Format> k_quant_formats();
std::vector<Format> small_block_formats();
std::vector<Format> nonlinear_formats();

}  // namespace jax_nvfp4
