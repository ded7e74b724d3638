// RMSNorm: of activations, rounded to 16 bits for the tensor cores; or as an operation of its own.
#pragma once

#include "device/arrays.h"
#include "device/queue.h"

namespace jax_nvfp4 {

constexpr int kNormPiece = 32 * 8;     // features whose squares one warp adds up
constexpr int kLongestNorm = 1 << 22;  // shared memory holds a sum for every piece

struct Norm {
  Floats gain;  // [k]. Without it a matmul has no norm, and `rms_norm` gains of one.
  float eps;
  float inverse_features;  // of the true number of features, which k may have been padded beyond
};

constexpr Dtype normalized_dtype(Dtype x) { return x == Dtype::kF16 ? x : Dtype::kBf16; }

struct RmsNormParams {
  Floats x;  // [rows, k]
  Norm norm;
  Floats residual, out;  // [rows, k]
  int k;
  Floats scale;  // one number, which multiplies the sum with the residual; or none
};

void rms_norm(Queue& queue, int rows, const RmsNormParams& p);

}  // namespace jax_nvfp4
