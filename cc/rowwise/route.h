// A router's choice: each row's largest logits, and their softmax.
#pragma once

#include "device/arrays.h"
#include "device/queue.h"

namespace jax_nvfp4 {

struct RouteParams {
  Floats logits;  // [rows, experts + shared]
  int32_t* ids;   // [rows, top_k + shared], by falling logit. A tie goes to the lower index, and NaN is the
                  // largest.
  float* gates;   // [rows, top_k + shared]
  int rows, experts, top_k;
  int shared;      // further experts, which every row takes last, with the sigmoids of their logits
  bool normalize;  // whether the softmax is over the chosen alone, and not over all
};

void route(Queue& queue, const RouteParams& p);

}  // namespace jax_nvfp4
