// One matmul call, as the kernels see it.
#pragma once

#include "arrays.h"

namespace jax_nvfp4 {

// Splits a count into runs whose lengths differ by at most one, the longer ones first.
struct Runs {
  int length, longer;

  static constexpr Runs of(int count, int runs) { return {count / runs, count % runs}; }
  constexpr int first(int run) const { return run * length + (run < longer ? run : longer); }
  constexpr int size(int run) const { return length + (run < longer); }
};

// The kernels count inputs, outputs and tiles in 32 bits, and bytes in 64.
constexpr int64_t kLargestSide = int64_t{1} << 29, kLargestWeight = int64_t{1} << 38;
constexpr int kLongestNorm = 1 << 22;  // shared memory holds a sum for every 256 features

struct Matrix {
  const uint8_t* packed;  // [blocks, chunks, 4 tiles]
  const float* scale;     // [1] or [n]
  bool scale_per_output;
};

// RMSNorm of the activations.
struct Norm {
  Floats gain;  // [k]
  float eps;
  float mean;  // one over the number of features, which k may have been padded beyond
};

// Where the 16-bit columns of the MMA come from: `x` as it is, or made of `x` inside the kernel.
enum class Source : int { kCopied, kSplit, kNormalized };

struct Params {
  Floats x;  // [rows, k], or [columns, k] once a kernel before has split it
  Matrix w;
  Floats bias;           // [n]
  Floats out;            // [rows, n], or [rows, n / 2] with `swiglu`
  const void* residual;  // like `out`, or null
  int n, k;              // k is a multiple of 8
  bool swiglu;           // outputs 2i and 2i + 1 become silu(first) * second
  Norm norm;

  // The launcher sets the rest.
  int columns;  // of the MMA
  int span;     // columns per CTA
  bool singly;  // whether a lane's two outputs are not one aligned pair in `out`
  bool paired;  // whether each row is two adjacent columns
  bool early;   // whether the kernel may start before `x` is ready
  Source source;
};

// What `fused_qkv` does with the outputs in place of storing them. Arrays of three are for Q, K and V.
struct Heads {
  Matrix w[3];
  int first[4];             // output; the last is n
  Floats out[3];            // [rows, q_heads * head_dim], and the caches as [capacity, kv_heads * head_dim]
  const float* divisor[3];  // a scalar, or null
  Floats gain[3];           // [head_dim], for RMSNorm
  const float *cos, *sin;   // [rows, head_dim / 2], or null
  const uint32_t* slots;    // [rows, slot_words]
  int capacity, slot_words, head_dim;
  float eps, mean;  // as in `Norm`
  bool joined;      // whether the three are parts of one weight

  constexpr int kind_of(int output) const { return (output >= first[1]) + (output >= first[2]); }
};

}  // namespace jax_nvfp4
