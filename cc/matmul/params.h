// One matmul call, as the kernels see it.
#pragma once

#include <cstdint>

namespace jax_nvfp4 {

enum class Dtype : int { kBf16, kF16, kF32 };

constexpr int bytes_of(Dtype dtype) { return dtype == Dtype::kF32 ? 4 : 2; }

// Splits a count into runs whose lengths differ by at most one, the longer ones first.
struct Runs {
  int length, longer;

  static constexpr Runs of(int count, int runs) { return {count / runs, count % runs}; }
  constexpr int first(int run) const { return run * length + (run < longer ? run : longer); }
  constexpr int size(int run) const { return length + (run < longer); }
};

// The kernels count inputs, outputs and tiles in 32 bits, and bytes in 64.
constexpr int64_t kLargestSide = int64_t{1} << 29, kLargestWeight = int64_t{1} << 38;

// Where the 16-bit columns of the MMA come from. All but the first make two adjacent columns of each row.
enum class Source : int { kReady, kPreviousKernel, kF16, kF32 };

struct Params {
  const void* x;           // [columns, k] and 16-bit, or [rows, k] where `source` names its type
  const uint8_t* weights;  // [blocks, chunks, 4 tiles]
  const float* scale;      // [1] or [n]
  const void* bias;        // [n], or null
  void* out;               // [rows, n]
  int columns;             // of the MMA: the rows, or two terms for each
  int n, k;                // k is a multiple of 8
  Source source;
  bool scale_per_output;
  Dtype bias_dtype, out_dtype;
};

}  // namespace jax_nvfp4
