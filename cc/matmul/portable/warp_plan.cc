#include "matmul/portable/warp_plan.h"

namespace jax_nvfp4::warp {

Layout make_layout(const Problem& problem, const Plan& plan) {
  const int weights = tiles_per_warp(problem.format) * problem.format.tile_bytes;
  const int activations = std::min(problem.m, plan.tile_m) * kPaddedRowBytes;  // only the rows that exist
  return {.segment_chunks = Partition::into(plan.segments, problem.chunks()),
          .chunks = problem.chunks(),
          .stages = plan.stages,
          .stage_bytes = weights + activations};
}

int shared_bytes(const Problem& problem, const Plan& plan) {
  return plan.consumers_n * plan.consumers_k * plan.stages * make_layout(problem, plan).stage_bytes;
}

std::vector<Plan> plans(const Problem& problem, int segments) {
  if (problem.head_dim) return {};
  const int consumers_n = ceil_div(4, segments);  // so that a CTA has at least four warps
  const int cta_outputs = consumers_n * tiles_per_warp(problem.format) * kTileN;
  std::vector<Plan> all;
  for (int tile_m = problem.m > 8 ? 16 : 8; tile_m >= 8; tile_m /= 2) {
    for (int stages = kMaxStages; stages > 0; --stages) {
      all.push_back({.kernel = Kernel::kWarp,
                     .segments = segments,
                     .tile_m = tile_m,
                     .consumers_n = consumers_n,
                     .consumers_k = segments,
                     .clusters_n = ceil_div(problem.n, cta_outputs),
                     .stages = stages,
                     .warp_tiles = tiles_per_warp(problem.format)});
    }
  }
  return all;
}

}  // namespace jax_nvfp4::warp
