// The normalizer of a softmax, summed in an order that depends on the row's length alone.
#pragma once

#include <cstdint>

#include "queue.h"

namespace jax_nvfp4 {

// `x` is [rows, length], and `out` is [rows].
void logsumexp(Queue& queue, const float* x, float* out, int rows, int length);

}  // namespace jax_nvfp4
