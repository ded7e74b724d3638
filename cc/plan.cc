#include "plan.h"

#include <cmath>
#include <map>
#include <mutex>
#include <set>
#include <tuple>

#include "cost.h"

namespace jax_nvfp4 {
namespace {

// The GPU for which K is split, whichever runs the kernel.
constexpr Gpu kHopper = {132, 232448, true, true};

// Widths that hold the columns, or an equal share of them.
std::vector<int> widths_for(const Problem& problem, Kernel kernel) {
  std::vector<int> widths;
  for (int width : kWidths) {
    if (!is_built(kernel, width, problem.tile_bytes, problem.grouped, problem.heavy)) continue;
    if (!widths.empty() && widths.back() < std::min(problem.columns / 4, 32)) widths.pop_back();
    widths.push_back(width);
    if (width >= problem.columns) break;
  }
  return widths;
}

std::vector<Plan> warp_plans(const Problem& problem, int segments) {
  const int teams = ceil_div(4, segments),
            groups = ceil_div(problem.n, teams * warp_tiles(problem.tile_bytes) * kTileN);
  std::vector<Plan> plans;
  for (int width = problem.columns > 8 ? 16 : 8; width >= 8 && !problem.head_dim; width /= 2) {
    for (int stages = 3; stages > 0; --stages)
      plans.push_back({Kernel::kWarp, segments, segments, width, teams, groups, stages});
  }
  return plans;
}

// The fewest groups, and as many as fill the last wave, some of them a block short.
std::set<int> groups_for(const Problem& problem, const Gpu& gpu, const Plan& plan) {
  if (problem.head_dim) return {problem.n / problem.head_dim};
  const int blocks = ceil_div(problem.n, kBlockN), fewest = ceil_div(blocks, plan.teams);
  const int wave = std::max(1, gpu.sms / plan.cluster()), spread = ceil_div(fewest, wave) * wave;
  if (problem.columns > plan.width || ceil_div(blocks, spread) < plan.teams) return {fewest};
  return {fewest, std::min(blocks, spread)};
}

std::vector<Plan> warpgroup_plans(const Problem& problem, const Gpu& gpu, int segments) {
  // A grouped format takes so long over a chunk that more stages would only delay its start.
  const int deepest =
      std::clamp(run_of(problem, segments), 2, problem.grouped ? 4 - problem.heavy : kMaxStages);
  std::vector<Plan> plans;
  for (int width : widths_for(problem, Kernel::kWarpgroup)) {
    for (int parts = 1; parts <= most_warpgroups(width); ++parts) {
      for (int teams = 1; segments % parts == 0 && teams * parts <= most_warpgroups(width); ++teams) {
        Plan plan = {Kernel::kWarpgroup, segments, parts, width, teams};
        plan.sharers = std::max(1, problem.head_dim / kBlockN / teams);
        if (plan.cluster() > kMaxCluster || problem.head_dim % (teams * kBlockN) ||
            (teams - 1) * kBlockN >= problem.n)
          continue;
        for (int groups : groups_for(problem, gpu, plan)) {
          for (int stages : std::set{2, std::min(deepest, 3), std::min(deepest, 4), std::min(deepest, 6)}) {
            plan.groups = groups, plan.stages = stages;
            plans.push_back(plan);
            if (!problem.paired || problem.columns > width || width > kWidestSplit) continue;
            plans.push_back(plan), plans.back().splits = true;
          }
        }
      }
    }
  }
  return plans;
}

std::vector<Plan> wide_plans(const Problem& problem, const Gpu& gpu, int segments) {
  std::vector<Plan> plans;
  if (problem.columns <= 32 || problem.head_dim > kWideTeams * kBlockN) return plans;
  for (int width : widths_for(problem, Kernel::kWide)) {
    if (width > kWidestTotal && segments > 1) continue;
    const int groups = ceil_div(problem.n, kWideTeams * kBlockN);
    const Plan alone = {Kernel::kWide, segments, 1, width, kWideTeams, groups, kMaxStages / 2};
    Plan sharing = alone, alternating = alone;
    sharing.sharers = 2, sharing.groups = ceil_div(groups, 2);
    alternating.alternates = true;
    plans.push_back(alone);
    if (gpu.sms > 1 && groups > 1) plans.push_back(sharing);
    if (gpu.sms > 1 && segments % 2 == 0 && !problem.head_dim) plans.push_back(alternating);
  }
  for (Plan& plan : plans) {
    while (plan.stages > 2 && shared_bytes(problem, plan) > gpu.shared_bytes) --plan.stages;
  }
  return plans;
}

std::optional<Plan> fastest(const Problem& problem, const Gpu& gpu, int segments) {
  std::optional<Plan> best;
  double least = 0;
  for (Kernel kernel : {Kernel::kWarpgroup, Kernel::kWide}) {
    for (const Plan& plan : candidates(problem, gpu, kernel, segments)) {
      const double time = nanoseconds(problem, plan, gpu);
      if (!best || time < least) best = plan, least = time;
    }
  }
  return best;
}

// A split serves every row count. Few rows matter most, but many would rather have few segments, and only one
// allows the widest tile.
int search_segments(int n, int k, int tile_bytes) {
  constexpr double kWeightOf64Rows = 0.04, kMostLossAt64Rows = 1.2, kGainOverOne = 1.02;
  int best = std::min(ceil_div(k, kChunkK), kMaxSegments);
  double least = INFINITY, least_at_64 = INFINITY;
  for (int segments : {1, 2, 3, 4, 6, 8, 12, 16}) {
    if (segments > ceil_div(k, kChunkK) || run_of({n, k}, segments) > kLongestRun) continue;
    const auto time_of = [&](int rows) {
      const Problem problem = {n, k, rows, false, tile_bytes};
      return nanoseconds(problem, fastest(problem, kHopper, segments).value(), kHopper);
    };
    const double at_64 = time_of(64),
                 time = (time_of(8) + kWeightOf64Rows * at_64) * (segments > 1 ? kGainOverOne : 1);
    least_at_64 = std::min(least_at_64, at_64);
    if (time < least && at_64 <= kMostLossAt64Rows * least_at_64) best = segments, least = time;
  }
  return best;
}

// A search takes longer than the kernel, and calls outside a CUDA graph repeat it.
template <class Key, class Search>
auto remembered(const Key& key, Search search) {
  constexpr size_t kMostEntries = 1 << 14;
  static std::mutex mutex;
  static std::map<Key, decltype(search())> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  if (known.size() == kMostEntries) known.clear();
  return known[key] = search();
}

}  // namespace

int choose_segments(int n, int k, int tile_bytes) {
  return remembered(std::tuple(n, k, tile_bytes), [&] { return search_segments(n, k, tile_bytes); });
}

std::vector<Plan> candidates(const Problem& problem, const Gpu& gpu, Kernel kernel, int segments) {
  if (kernel != Kernel::kWarp && (!gpu.wgmma || run_of(problem, segments) > kLongestRun)) return {};
  std::vector<Plan> plans = kernel == Kernel::kWarp        ? warp_plans(problem, segments)
                            : kernel == Kernel::kWarpgroup ? warpgroup_plans(problem, gpu, segments)
                                                           : wide_plans(problem, gpu, segments);
  const auto too_large = [&](const Plan& plan) { return shared_bytes(problem, plan) > gpu.shared_bytes; };
  plans.erase(std::remove_if(plans.begin(), plans.end(), too_large), plans.end());
  if (kernel == Kernel::kWarp && !plans.empty()) plans.resize(1);  // they are in order of preference
  return plans;
}

std::optional<Plan> choose_plan(const Problem& p, const Gpu& gpu, int segments) {
  const std::tuple key(p.n, p.k, p.columns, p.paired, p.tile_bytes, p.grouped, p.heavy, p.norm, p.head_dim,
                       p.staged, gpu.sms, gpu.shared_bytes, gpu.wgmma, segments);
  return remembered(key, [&] {
    if (const auto plan = fastest(p, gpu, segments)) return plan;
    const auto portable = candidates(p, gpu, Kernel::kWarp, segments);
    return portable.empty() ? std::nullopt : std::optional(portable[0]);
  });
}

}  // namespace jax_nvfp4
