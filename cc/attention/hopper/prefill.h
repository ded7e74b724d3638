// Prefill attention with `wgmma`, on sm_90a. `kernel.cuh` has the design.
#pragma once

#include "attention/attention.h"

namespace jax_nvfp4::hopper_prefill {

constexpr int kMostSharedBytes = 227 * 1024;  // all that Hopper gives a CTA

// The CTAs that share a head's features. Each can make NaN only of its own.
constexpr int shares(int head_dim) { return head_dim > kLongestWholeHead ? 2 : 1; }

// Whether the GPU can run the kernel, and the call should take it.
bool suits(const Gpu& gpu, const AttentionParams& p);

void launch(Queue& queue, const AttentionParams& p);

}  // namespace jax_nvfp4::hopper_prefill
