// What is common to the kernels' plans. Each kernel's own sizes and candidates are beside it, in `*_plan.h`.
#include "matmul/plan.h"

#include <tuple>

#include "matmul/cost.h"
#include "matmul/hopper/warpgroup_plan.h"
#include "matmul/hopper/wide_plan.h"
#include "matmul/memo.h"
#include "matmul/portable/multistage_plan.h"
#include "matmul/portable/warp_plan.h"

namespace jax_nvfp4 {
namespace {

std::optional<Plan> fastest(const Problem& problem, const Gpu& gpu, int segments) {
  std::optional<Plan> best;
  double least = 0;
  for (Kernel kernel : {Kernel::kMultistage, Kernel::kWarpgroup, Kernel::kWide}) {
    for (const Plan& plan : candidates(problem, gpu, kernel, segments)) {
      const double time = nanoseconds(problem, plan, gpu);
      if (!best || time < least) {
        best = plan;
        least = time;
      }
    }
  }
  return best;
}

}  // namespace

std::vector<int> tile_ms_for(const Problem& problem, Kernel kernel) {
  std::vector<int> sizes;
  for (int tile_m : kTileMs) {
    if (!is_built(kernel, tile_m, problem.format)) continue;
    const bool last_is_too_small = !sizes.empty() && sizes.back() < std::min(problem.m / 4, 32);
    if (last_is_too_small) sizes.pop_back();
    sizes.push_back(tile_m);
    if (tile_m >= problem.m) break;
  }
  return sizes;
}

// TMA is slow at rows that do not exist, so its kernels share the rows evenly among their tiles.
int rows_per_tile(const Problem& problem, const Plan& plan) {
  if (!uses_wgmma(plan.kernel) || problem.listed_row_tiles) return plan.tile_m;
  const int share = ceil_div(problem.m, count_row_tiles(problem, plan));
  const bool multicasts = plan.kernel == Kernel::kWide && plan.cluster_n > 1;
  if (multicasts) return round_up(share, 8 * plan.cluster_n);  // each CTA loads whole swizzles of 8 rows
  return round_up(share, problem.two_terms ? 2 : 1);
}

ActivationSource activation_source(const Problem& problem, const Plan& plan) {
  if (plan.makes_terms) return ActivationSource::kSplitIntoTerms;
  const bool can_normalize = plan.kernel == Kernel::kWarpgroup && has_one_row_tile(problem, 1) &&
                             problem.k <= warpgroup::kLongestFusedNorm;
  return problem.may_normalize && can_normalize ? ActivationSource::kNormalized : ActivationSource::kCopied;
}

int threads(const Plan& plan) {
  if (plan.kernel == Kernel::kWarp) return 32 * plan.consumers_n * plan.consumers_k;
  if (plan.kernel == Kernel::kMultistage) {
    return 32 * plan.consumers_n * plan.consumers_k * multistage::tiling_of(plan).warps_m();
  }
  return plan.kernel == Kernel::kWide ? wide::kThreads : warpgroup::threads(plan);
}

int shared_bytes(const Problem& problem, const Plan& plan) {
  if (plan.kernel == Kernel::kWarp) return warp::shared_bytes(problem, plan);
  if (plan.kernel == Kernel::kMultistage) {
    return plan.consumers_k * multistage::make_layout(problem, plan).pipeline_bytes;
  }
  if (plan.kernel == Kernel::kWide) return wide::shared_bytes(problem, plan);
  return plan.consumers_k * warpgroup::pipeline_bytes(problem, plan);
}

TileScheduler make_scheduler(const Problem& problem, const Plan& plan, const Gpu& gpu,
                             const RowTile* listed) {
  TileScheduler scheduler = {.listed = listed,
                             .m = problem.m,
                             .rows_per_tile = rows_per_tile(problem, plan),
                             .row_tiles = count_row_tiles(problem, plan),
                             .strips = {.length = plan.consumers_n, .longer_runs = 0},
                             .cluster = plan.cluster(),
                             .cluster_n = plan.cluster_n,
                             .clusters_n = plan.clusters_n};
  if (plan.kernel == Kernel::kWarpgroup) {  // some of its CTAs may be a block short
    scheduler.strips = Partition::into(plan.clusters_n * plan.cluster_n, problem.blocks());
  } else if (plan.kernel == Kernel::kWide) {
    const int tiles = count_tiles(problem, plan), halved = wide::halved_tiles(problem, plan, gpu);
    scheduler.first_halved_item = (tiles - halved) * plan.cluster();
    scheduler.items = (tiles + halved) * plan.cluster();
  }
  return scheduler;
}

std::vector<Plan> candidates(const Problem& problem, const Gpu& gpu, Kernel kernel, int segments) {
  std::vector<Plan> plans;
  if (kernel == Kernel::kWarp) {
    plans = warp::plans(problem, segments);
  } else if (gpu.wgmma != uses_wgmma(kernel) || problem.longest_segment(segments) > kLongestRun) {
    return {};
  } else if (kernel == Kernel::kMultistage) {
    plans = multistage::plans(problem, segments);
  } else {
    plans = (kernel == Kernel::kWide ? wide::plans : warpgroup::plans)(problem, gpu, segments);
  }
  std::erase_if(plans, [&](const Plan& plan) {
    return shared_bytes(problem, plan) > gpu.shared_bytes ||
           plan.cluster() > std::min(gpu.max_cluster, gpu.sms);
  });
  if (kernel == Kernel::kWarp && !plans.empty()) plans.resize(1);  // they are in order of preference
  return plans;
}

std::optional<Plan> choose_plan(const Problem& problem, const Gpu& gpu, int segments) {
  return memoized(std::tuple(problem, gpu, segments), [&] {
    const auto by_warps = candidates(problem, gpu, Kernel::kWarp, segments);
    const auto best = fastest(problem, gpu, segments);
    if (by_warps.empty()) return best;
    const bool warps_win = !best || (!gpu.wgmma && warp::beats_multistage(problem, by_warps[0], gpu));
    return warps_win ? std::optional(by_warps[0]) : best;
  });
}

}  // namespace jax_nvfp4
