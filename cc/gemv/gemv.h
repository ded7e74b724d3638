// NVFP4 matrices times NVFP4 vectors, read where they lie.
#pragma once

#include "device/arrays.h"
#include "device/queue.h"

namespace jax_nvfp4 {

struct GemvParams {
  const uint8_t *a, *a_scales;  // [batches, m, blocks * 8] and [batches, m, blocks], or swizzled
  const uint8_t *b, *b_scales;  // [batches, blocks * 8] and [batches, blocks], or swizzled as one of 128 rows
  const float* scale;           // one for each `scale_batches` batches
  Floats out;                   // [batches, m]
  int batches, m, blocks;       // of 16 inputs
  int scale_batches;
  bool swizzled;
};

// The codes must be aligned to 8 bytes.
void gemv(Queue& queue, const GemvParams& p);

}  // namespace jax_nvfp4
