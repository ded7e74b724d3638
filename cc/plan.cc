#include "plan.h"

#include <set>
namespace jax_nvfp4 {

int choose_segments(int n, int k, int) {
  const int chunks = ceil_div(k, kChunkK);
  return std::min({std::max(n >= 16384 ? 1 : 4, ceil_div(chunks, kLongestRun)), chunks, kMaxSegments});
}

std::vector<Plan> candidates(const Problem& problem, const Gpu& gpu, Kernel kernel, int segments) {
  const int blocks = ceil_div(problem.n, kBlockN), run = ceil_div(ceil_div(problem.k, kChunkK), segments);
  int width = 8;
  while (width < std::min(problem.columns, widest(kernel, problem.grouped))) width *= 2;
  std::vector<Plan> plans;
  if (kernel == Kernel::kWarp) {
    const int teams = ceil_div(4, segments);
    Plan plan = {kernel, segments, segments,
                 width,  teams,    ceil_div(problem.n, teams * warp_tiles(problem.tile_bytes) * kTileN),
                 3};
    while (shared_bytes(problem, plan) > gpu.shared_bytes) --plan.stages;
    return {plan};
  }
  if (!gpu.wgmma || run > kLongestRun) return plans;
  for (int parts = 1; parts <= kMaxWarpgroups; ++parts) {
    for (int teams = 1; segments % parts == 0 && teams * parts <= kMaxWarpgroups; ++teams) {
      const int fewest = ceil_div(blocks, teams), wave = std::max(1, gpu.sms * parts / segments);
      for (int groups : std::set{fewest, std::min(blocks, ceil_div(fewest, wave) * wave)}) {
        if (ceil_div(blocks, groups) < teams) continue;
        const auto cap = [&](int stages) { return std::min(stages, std::max(2, run)); };
        for (int stages : std::set{cap(2), cap(3), cap(4), cap(6)}) {
          const Plan plan = {kernel, segments, parts, width, teams, groups, stages};
          if (shared_bytes(problem, plan) <= gpu.shared_bytes) plans.push_back(plan);
        }
      }
    }
  }
  return plans;
}

Plan choose_plan(const Problem& problem, const Gpu& gpu) {
  const int segments = choose_segments(problem.n, problem.k, problem.tile_bytes);
  const auto plans = candidates(problem, gpu, Kernel::kWarpgroup, segments);
  return plans.empty() ? candidates(problem, gpu, Kernel::kWarp, segments)[0] : plans.back();
}

}  // namespace jax_nvfp4
