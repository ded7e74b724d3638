// The warp kernel's sizes and plans: what the host and `warp_kernel.cuh` agree on.
#pragma once

#include "matmul/plan.h"

namespace jax_nvfp4::warp {

constexpr int kMaxStages = 3;
constexpr int kMaxWarps = kMaxSegments;

// Weight tiles per warp. Two share one read of the activations, where they are small enough.
constexpr int tiles_per_warp(FormatTraits format) { return format.code_bits < 8 ? 2 : 1; }

// A plan, as the kernel reads it.
struct Layout {
  Partition segment_chunks;
  int chunks;  // of all of K
  int stages;
  int stage_bytes;  // of one warp
};

Layout make_layout(const Problem& problem, const Plan& plan);
int shared_bytes(const Problem& problem, const Plan& plan);

// Its warps never meet in their main loop. That wins where a call is short and its activations are still
// small.
constexpr bool beats_multistage(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  const bool is_one_wave = plan.clusters_n <= gpu.sms && plan.segments > 1 && plan.stages == kMaxStages;
  return is_one_wave && plan.warp_tiles == 2 && has_one_row_tile(problem, 8) && problem.m > 4;
}

// In order of preference.
std::vector<Plan> plans(const Problem& problem, int segments);

}  // namespace jax_nvfp4::warp
