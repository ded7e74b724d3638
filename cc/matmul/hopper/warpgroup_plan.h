// The warpgroup kernel's sizes and plans: what the host and `warpgroup_kernel.cuh` agree on.
#pragma once

#include "device/divisor.h"
#include "matmul/hopper/sizes.h"
#include "matmul/plan.h"

namespace jax_nvfp4::warpgroup {

// What the kernel can do by itself, in place of a kernel before it. Every CTA repeats that work, so it pays
// only for few rows: splitting activations into terms, and the RMSNorm of a single row.
constexpr int kMostRowsForTerms = 16;
constexpr int kTileMForNorm = 8;
constexpr int kLongestFusedNorm = 8192;

// With fewer rows, the reduction buffer is too small to be worth a barrier.
constexpr int kLeastTileMForSumsInRing = 32;

// What the register file allows, beside the producers.
constexpr int most_consumers(int tile_m) { return tile_m <= 80 ? 4 : 3; }

// Whether a consumer frees a stage as soon as it can, at the price of waiting for its MMAs. That pays where
// only memory holds the kernel up.
constexpr bool releases_eagerly(FormatTraits format, int tile_m) {
  return format.is_verbatim() && tile_m <= 64;
}

// Producer warps per pipeline. One is enough to issue loads, but not to make terms.
constexpr int producers(const Plan& plan) {
  return plan.makes_terms ? std::min(4 / plan.consumers_k, plan.stages) : 1;
}

// A plan, as the kernel reads it.
struct Layout {
  Partition segment_chunks;
  Divisor segments, pipelines;  // in all; and per CTA
  Divisor cluster_k, cluster;
  int head_blocks;  // for `fused_qkv`
  int chunks;       // of all of K
  int stages;
  int activation_slots;  // chunks of activations that a pipeline holds
  int first_producer_warp, producers;
  int weight_stage_bytes, pipeline_bytes;
  int reduction_offset, barriers_offset;  // in a pipeline
  bool sums_in_ring;
};

Layout make_layout(const Problem& problem, const Plan& plan);
int threads(const Plan& plan);
int pipeline_bytes(const Problem& problem, const Plan& plan);
std::vector<Plan> plans(const Problem& problem, const Gpu& gpu, int segments);

}  // namespace jax_nvfp4::warpgroup
