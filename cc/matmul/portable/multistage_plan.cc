#include "matmul/portable/multistage_plan.h"

#include <set>

namespace jax_nvfp4::multistage {
namespace {

constexpr int kFewestWarps = 4;  // one for each scheduler of an SM

// A tile is more than half full, and is no small share of the rows unless it is large.
bool suits_rows(Tiling tiling, int m) {
  return tiling.tile_m < 2 * std::max(m, 8) && tiling.tile_m >= std::min(m / 4, 32);
}

}  // namespace

Layout make_layout(const Problem& problem, const Plan& plan) {
  const int weight_bytes = plan.consumers_n * plan.warp_tiles * problem.format.tile_bytes;
  const int stage_bytes = weight_bytes + plan.tile_m * kPaddedRowBytes;
  // Where pipelines add up their sums, those take the place of the stages.
  const int fragments =
      plan.consumers_k * plan.cluster_k > 1 ? plan.consumers_n * plan.warp_tiles * plan.tile_m / 8 : 0;
  const int rows_per_turn = 2 * plan.consumers_n * tiling_of(plan).warps_m();
  const int64_t inputs_per_turn = int64_t{rows_per_turn} * problem.k;
  return {.segment_chunks = Partition::into(plan.segments, problem.chunks()),
          .cluster_k = Divisor::of(plan.cluster_k),
          .segments_per_pipeline = plan.segments / (plan.consumers_k * plan.cluster_k),
          .chunks = problem.chunks(),
          .last_strip = (problem.n - 1) / (plan.warp_tiles * kTileN),
          .stages = plan.stages,
          .weight_bytes = weight_bytes,
          .stage_bytes = stage_bytes,
          .pipeline_bytes = std::max(plan.stages * stage_bytes, fragments * kFragmentBytes),
          .turns = ceil_div(std::min(problem.m, plan.tile_m), rows_per_turn),
          .rows_per_turn = Divisor::of(rows_per_turn),
          .inputs_per_turn = inputs_per_turn,
          .inputs_to_next_chunk = kChunkK - (tiling_of(plan).usual_turns() - 1) * inputs_per_turn};
}

std::vector<Plan> plans(const Problem& problem, int segments) {
  std::vector<Plan> all;
  if (problem.head_dim) return all;
  for (const Tiling& tiling : kTilings) {
    if (!is_built(tiling, problem.format) || !suits_rows(tiling, problem.m)) continue;
    // The segments in turn, side by side in a CTA, or side by side in a cluster.
    for (const auto& [consumers_k, cluster_k] :
         std::set<std::pair<int, int>>{{1, 1}, {segments, 1}, {1, segments}}) {
      const bool has_total = segments > consumers_k * cluster_k;
      if (tiling.total_in_registers && !has_total) continue;
      for (int consumers_n : {1, 2, 3, 4, 6, 8, 12, 16}) {
        const int pipeline_warps = consumers_n * tiling.warps_m(), warps = pipeline_warps * consumers_k;
        const bool can_copy_rows = 2 * pipeline_warps * tiling.most_turns() >= tiling.tile_m;
        if (warps < kFewestWarps || warps > tiling.most_warps(problem.format) || !can_copy_rows) continue;
        for (int stages : {2, 3, kMaxStages}) {
          all.push_back({.kernel = Kernel::kMultistage,
                         .segments = segments,
                         .tile_m = tiling.tile_m,
                         .consumers_n = consumers_n,
                         .consumers_k = consumers_k,
                         .cluster_k = cluster_k,
                         .clusters_n = ceil_div(problem.n, consumers_n * tiling.warp_tiles * kTileN),
                         .stages = stages,
                         .warp_tiles = tiling.warp_tiles,
                         .total_in_registers = tiling.total_in_registers});
        }
      }
    }
  }
  return all;
}

}  // namespace jax_nvfp4::multistage
