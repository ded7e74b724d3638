#include "matmul/hopper/wide_plan.h"

namespace jax_nvfp4::wide {
namespace {

// Where the CTA receives one consumer's sums from the cluster's other CTA, or gathers its heads.
int reduction_bytes(const Problem& problem, const Plan& plan) {
  if (plan.cluster_k > 1) return kTilesPerBlock * plan.tile_m / 8 * kFragmentBytes;
  return problem.head_dim ? kHeadRowsAtOnce / 2 * line_bytes(kConsumers) : 0;
}

}  // namespace

Layout make_layout(const Problem& problem, const Plan& plan) {
  return {.segment_chunks = Partition::into(plan.segments, problem.chunks()),
          .segments = plan.segments,
          .chunks = problem.chunks(),
          .stages = plan.stages,
          .cluster_k = plan.cluster_k,
          .reduction_bytes = reduction_bytes(problem, plan),
          .tma_stores = problem.tma_stores};
}

int shared_bytes(const Problem& problem, const Plan& plan) {
  const int stage = plan.tile_m * kChunkRowBytes + kConsumers * kTilesPerBlock * problem.format.tile_bytes;
  return round_up(plan.stages * stage + reduction_bytes(problem, plan) + kBarrierBytes, kSwizzleBytes);
}

int halved_tiles(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  const int64_t tiles = count_tiles(problem, plan), wave = gpu.sms / plan.cluster(), last_wave = tiles % wave;
  if (plan.cluster_k > 1 || problem.head_dim > kBlockN) return 0;  // these need both consumers
  // The consumers share the memory that heads go through, so one may not run ahead into a halved tile.
  if (problem.head_dim && last_wave < tiles) return 0;
  return 2 * last_wave <= wave ? last_wave : 0;
}

std::vector<Plan> plans(const Problem& problem, const Gpu& gpu, int segments) {
  std::vector<Plan> all;
  if (problem.m <= 32 || problem.head_dim > kConsumers * kBlockN) return all;
  const int tiles_n = ceil_div(problem.blocks(), kConsumers);
  for (int tile_m : tile_ms_for(problem, Kernel::kWide)) {
    if (tile_m > kMostRowsWithTotal && segments > 1) continue;
    const auto add = [&](int cluster_n, int cluster_k) {
      Plan plan = {.kernel = Kernel::kWide,
                   .segments = segments,
                   .tile_m = tile_m,
                   .consumers_n = kConsumers,
                   .cluster_n = cluster_n,
                   .cluster_k = cluster_k,
                   .clusters_n = ceil_div(tiles_n, cluster_n),
                   .stages = kMaxStages};
      while (plan.stages > 2 && wide::shared_bytes(problem, plan) > gpu.shared_bytes) --plan.stages;
      all.push_back(plan);
    };
    add(1, 1);
    if (tiles_n > 1) add(2, 1);
    if (segments % 2 == 0 && !problem.head_dim) add(1, 2);
  }
  return all;
}

}  // namespace jax_nvfp4::wide
