#include "matmul/hopper/warpgroup_plan.h"

#include <set>

namespace jax_nvfp4::warpgroup {
namespace {

int weight_stage_bytes(const Problem& problem, const Plan& plan) {
  return plan.consumers_n * kTilesPerBlock * problem.format.tile_bytes;
}

// A row that the kernel normalizes stays in shared memory for its whole segment.
int activation_slots(const Problem& problem, const Plan& plan) {
  const bool normalizes = activation_source(problem, plan) == ActivationSource::kNormalized;
  return normalizes ? problem.longest_segment(plan.segments) : plan.stages;
}

// Where a pipeline receives sums. `warpgroup_reduce.cuh` has the two layouts.
int reduction_bytes(const Problem& problem, const Plan& plan) {
  if (problem.head_dim) {
    const int owned_pairs = ceil_div(plan.tile_m / 2, plan.cluster());
    return owned_pairs * plan.cluster_k * line_bytes(problem.head_dim / kBlockN);
  }
  const int fragments = plan.consumers_n * kTilesPerBlock * plan.tile_m / 8;
  return plan.segments == 1 ? 0 : round_up(fragments, plan.segments) * kFragmentBytes;
}

int ring_bytes(const Problem& problem, const Plan& plan) {
  return activation_slots(problem, plan) * plan.tile_m * kChunkRowBytes +
         plan.stages * weight_stage_bytes(problem, plan);
}

int reduction_offset(const Problem& problem, const Plan& plan) {
  return plan.sums_in_ring ? 0 : ring_bytes(problem, plan);
}

int barriers_offset(const Problem& problem, const Plan& plan) {
  return std::max(ring_bytes(problem, plan),
                  reduction_offset(problem, plan) + reduction_bytes(problem, plan));
}

// Two ways to cut N: into the fewest clusters, or into as many as fill the last wave, some a block short.
std::set<int> clusters_along_n(const Problem& problem, const Gpu& gpu, const Plan& plan) {
  if (problem.head_dim) return {problem.n / problem.head_dim};
  const int fewest = ceil_div(problem.blocks(), plan.consumers_n);
  const int spread = round_up(fewest, std::max(1, gpu.sms / plan.cluster()));
  const bool leaves_consumers_idle = ceil_div(problem.blocks(), spread) < plan.consumers_n;
  if (!has_one_row_tile(problem, plan.tile_m) || leaves_consumers_idle) return {fewest};
  return {fewest, std::min(problem.blocks(), spread)};
}

std::set<int> stage_counts(const Problem& problem, int segments) {
  // Four stages of 16-bit weights keep memory busy, and more only lengthen its queues. A format that scales
  // sums takes so long over a chunk that more stages would only delay its start.
  int deepest = problem.format.is_unquantized() ? 4 : 6;
  if (problem.format.scales_sums()) deepest = problem.format.weight_terms > 1 ? 3 : 4;
  deepest = std::clamp(problem.longest_segment(segments), 2, deepest);
  return {2, std::min(deepest, 3), std::min(deepest, 4), deepest};
}

// Adds the plans that differ from `plan` in `clusters_n`, `stages` and the flags.
void add_variations(const Problem& problem, const Gpu& gpu, Plan plan, std::vector<Plan>& all) {
  const bool can_make_terms =
      problem.two_terms && has_one_row_tile(problem, plan.tile_m) && plan.tile_m <= kMostRowsForTerms;
  const bool can_sum_in_ring = plan.tile_m >= kLeastTileMForSumsInRing && reduction_bytes(problem, plan) > 0;
  for (int clusters_n : clusters_along_n(problem, gpu, plan)) {
    for (int stages : stage_counts(problem, plan.segments)) {
      plan.clusters_n = clusters_n;
      plan.stages = stages;
      all.push_back(plan);
      if (can_make_terms) all.emplace_back(plan).makes_terms = true;
      if (can_sum_in_ring) all.emplace_back(plan).sums_in_ring = true;
    }
  }
}

}  // namespace

int threads(const Plan& plan) { return plan.consumers_k * (128 * plan.consumers_n + 32 * producers(plan)); }

int pipeline_bytes(const Problem& problem, const Plan& plan) {
  constexpr int kNormBytes = 4 * kLongestFusedNorm / kNormPiece;
  return round_up(barriers_offset(problem, plan) + kBarrierBytes + kNormBytes, kSwizzleBytes);
}

Layout make_layout(const Problem& problem, const Plan& plan) {
  return {.segment_chunks = Partition::into(plan.segments, problem.chunks()),
          .segments = Divisor::of(plan.segments),
          .pipelines = Divisor::of(plan.consumers_k),
          .cluster_k = Divisor::of(plan.cluster_k),
          .cluster = Divisor::of(plan.cluster()),
          .head_blocks = problem.head_dim / kBlockN,
          .chunks = problem.chunks(),
          .stages = plan.stages,
          .activation_slots = activation_slots(problem, plan),
          .first_producer_warp = 4 * plan.consumers_n * plan.consumers_k,
          .producers = producers(plan),
          .weight_stage_bytes = weight_stage_bytes(problem, plan),
          .pipeline_bytes = pipeline_bytes(problem, plan),
          .reduction_offset = reduction_offset(problem, plan),
          .barriers_offset = barriers_offset(problem, plan),
          .sums_in_ring = plan.sums_in_ring};
}

std::vector<Plan> plans(const Problem& problem, const Gpu& gpu, int segments) {
  std::vector<Plan> all;
  const int head_blocks = problem.head_dim / kBlockN;
  for (int tile_m : tile_ms_for(problem, Kernel::kWarpgroup)) {
    for (int consumers_k = 1; consumers_k <= most_consumers(tile_m); ++consumers_k) {
      if (segments % consumers_k) continue;
      const int most_n = std::min(most_consumers(tile_m) / consumers_k, problem.blocks());
      for (int consumers_n = 1; consumers_n <= most_n; ++consumers_n) {
        if (head_blocks % consumers_n) continue;  // a cluster has exactly one head
        const Plan plan = {.kernel = Kernel::kWarpgroup,
                           .segments = segments,
                           .tile_m = tile_m,
                           .consumers_n = consumers_n,
                           .consumers_k = consumers_k,
                           .cluster_n = std::max(1, head_blocks / consumers_n),
                           .cluster_k = segments / consumers_k};
        add_variations(problem, gpu, plan, all);
      }
    }
  }
  return all;
}

}  // namespace jax_nvfp4::warpgroup
