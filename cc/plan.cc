#include "plan.h"

#include <algorithm>

namespace jax_nvfp4 {

int choose_segments(int n, int k, int) {
  const int chunks = ceil_div(k, kChunkK);
  return std::min({std::max(n >= 16384 ? 1 : 4, ceil_div(chunks, kLongestRun)), chunks, kMaxSegments});
}

Plan choose_plan(const Problem& problem, const Gpu& gpu) {
  Plan plan = {};
  plan.segments = choose_segments(problem.n, problem.k, problem.tile_bytes);
  plan.tiles = 1;
  if (!gpu.wgmma || (problem.columns <= 8 && problem.n < 16384)) {
    plan.kernel = Kernel::kWarp, plan.width = problem.columns <= 8 ? 8 : 16, plan.teams = 1, plan.stages = 4;
    plan.groups = ceil_div(problem.n, kTileN);
  } else {
    plan.kernel = Kernel::kWarpgroup, plan.teams = problem.n < 16384 ? 2 : 3, plan.stages = 4;
    for (plan.width = 8; plan.width < 64 && plan.width < problem.columns;) plan.width *= 2;
    plan.groups = ceil_div(problem.n, kBlockN * plan.teams);
  }
  while (shared_bytes(problem, plan) > gpu.shared_bytes) --plan.stages;
  return plan;
}

}  // namespace jax_nvfp4
