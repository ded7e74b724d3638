// Float32 and float16 activations as two bfloat16 *terms*, whose sum keeps 17 bits of the one and all of the
// other. The tensor cores multiply each term as a row of its own.
#pragma once

#include "device/arrays.h"
#include "device/queue.h"

namespace jax_nvfp4 {

struct SplitTermsParams {
  Floats x;   // [rows, k]
  void* out;  // bfloat16 [2 * rows, k]: row r of `x` becomes rows 2r and 2r + 1
  int k;      // a multiple of 4
};

void split_terms(Queue& queue, int rows, const SplitTermsParams& p);

}  // namespace jax_nvfp4
