#include "matmul/portable/multistage_plan.h"

namespace jax_nvfp4::multistage {

Layout make_layout(const Problem& problem, const Plan& plan) {
  const int weight_bytes = plan.consumers_n * plan.warp_tiles * problem.format.tile_bytes;
  const int stage_bytes = weight_bytes + plan.tile_m * kPaddedRowBytes;
  // Where pipelines add up their sums, those take the place of the stages.
  const int fragments = plan.consumers_k > 1 ? plan.consumers_n * plan.warp_tiles * plan.tile_m / 8 : 0;
  const int rows_per_turn = 2 * plan.consumers_n * tiling_of(plan).warps_m();
  return {.segment_chunks = Partition::into(plan.segments, problem.chunks()),
          .segments_per_pipeline = plan.segments / plan.consumers_k,
          .chunks = problem.chunks(),
          .last_strip = (problem.n - 1) / (plan.warp_tiles * kTileN),
          .stages = plan.stages,
          .weight_bytes = weight_bytes,
          .stage_bytes = stage_bytes,
          .pipeline_bytes = std::max(plan.stages * stage_bytes, fragments * kFragmentBytes),
          .turns = ceil_div(std::min(problem.m, plan.tile_m), rows_per_turn),
          .rows_per_turn = Divisor::of(rows_per_turn),
          .inputs_per_turn = int64_t{rows_per_turn} * problem.k};
}

std::vector<Plan> plans(const Problem& problem, int segments) {
  std::vector<Plan> all;
  if (problem.head_dim) return all;
  for (const Tiling& tiling : kTilings) {
    if (!is_built(tiling, problem.format)) continue;
    if (tiling.tile_m >= 2 * std::max(problem.m, 8) || tiling.tile_m < std::min(problem.m / 4, 32)) continue;
    if (problem.m <= 16 && tiling.tile_m < problem.m) continue;
    for (int consumers_k : {1, segments}) {
      for (int consumers_n : {1, 2, 3, 4, 6, 8, 12, 16}) {
        const int warps = consumers_n * consumers_k * tiling.warps_m();
        if (warps > tiling.most_warps(problem.format) || warps < 4 ||
            2 * consumers_n * tiling.warps_m() * tiling.most_turns() < tiling.tile_m)
          continue;
        for (int stages : {2, 3, 5}) {
          all.push_back({.kernel = Kernel::kMultistage,
                         .segments = segments,
                         .tile_m = tiling.tile_m,
                         .consumers_n = consumers_n,
                         .consumers_k = consumers_k,
                         .clusters_n = ceil_div(problem.n, consumers_n * tiling.warp_tiles * kTileN),
                         .stages = stages,
                         .warp_tiles = tiling.warp_tiles});
        }
      }
      if (segments == 1) break;
    }
  }
  return all;
}

}  // namespace jax_nvfp4::multistage
