// Draws a token from each row of logits. `jax_nvfp4/_ops/sample_reference.py` is the specification.
#pragma once

#include "device/arrays.h"
#include "device/queue.h"

namespace jax_nvfp4 {

constexpr int kSampleGroups = 1024;  // token i is in group i % kSampleGroups, which decides its random bits
constexpr int kLongestSampledRow = kSampleGroups * kSampleGroups;

struct SampleParams {
  Floats logits;             // [rows, length]
  const uint32_t* seeds;     // [rows, 2], the low word first
  const int32_t* positions;  // [rows], as are all below
  const float* temperature;
  const int32_t* top_k;  // a filter that is null is off
  const float* top_p;
  const float* min_p;
  int32_t* tokens;  // -1 for a row whose largest logit is not finite, or with a setting out of range
  int length;
};

void sample(Queue& queue, int rows, const SampleParams& p);

}  // namespace jax_nvfp4
