// The normalizer of a softmax, summed in an order that depends on the row's length alone.
#pragma once

#include "device/queue.h"

namespace jax_nvfp4 {

struct LogSumExpParams {
  const float* x;  // [rows, length]
  float* out;      // [rows]
  int length;
};

void logsumexp(Queue& queue, int rows, const LogSumExpParams& p);

}  // namespace jax_nvfp4
