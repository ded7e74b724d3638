// (shape, format, GPU) -> launch plan. Pure host code.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "geometry.h"
#include "matmul/params.h"

namespace jax_nvfp4 {

constexpr int kMaxSegments = 8;    // the largest portable cluster
constexpr int kMaxStages = 16;     // of the warpgroup kernel
constexpr int kMaxWarpgroups = 4;  // what the register file allows beside the producers
constexpr int kMaxWarpStages = 4;
constexpr int kMaxWarps = 16;     // of the warp kernel
constexpr int kWidestSplit = 16;  // the most columns of terms that the warpgroup kernel makes by itself

// The tensor cores truncate their sums, so a run's error grows with its length. This many chunks stay well
// inside the accuracy that we promise.
constexpr int kLongestRun = 64;

struct Gpu {
  int sms;
  int shared_bytes;  // the most that one CTA may have
  bool wgmma;        // whether the code that runs on it is sm_90a's
  bool dependent_launch;
};

struct Problem {
  int n, k;
  int columns;  // rows times activation terms
  bool paired;  // whether there are two terms
  int tile_bytes;
  bool grouped;  // whether the format scales sums rather than weights
};

enum class Kernel : int { kWarp, kWarpgroup };

struct Plan {
  Kernel kernel;
  int segments;  // of K. The only field on which the result's bits depend.
  int parts;     // segments per CTA; a cluster of CTAs holds them all
  int width;     // columns per CTA
  int teams;     // per CTA, each with its own outputs: a warpgroup, or a warp, for every part
  int groups;    // clusters along N
  int stages;    // chunks in flight
};

// Per warp of the warp kernel. Two tiles share one read of the activations.
constexpr int warp_tiles(int tile_bytes) { return tile_bytes < 2048 ? 2 : 1; }

// Each width costs build time in every format, and a grouped format needs registers for its unscaled sums.
constexpr int widest(Kernel kernel, bool grouped) { return kernel == Kernel::kWarp ? 16 : grouped ? 32 : 64; }

// Whether the matmul kernel reads x as it is and makes the two terms, in place of a kernel before it.
constexpr bool splits_activations(const Problem& problem, const Plan& plan) {
  return problem.paired && plan.kernel == Kernel::kWarpgroup && problem.columns <= kWidestSplit;
}

// Producer warps per part.
constexpr int producers(const Problem& problem, const Plan& plan) {
  return splits_activations(problem, plan) ? std::min(kMaxWarpgroups / plan.parts, plan.stages) : 1;
}

constexpr int threads(const Problem& problem, const Plan& plan) {
  return plan.parts *
         (plan.kernel == Kernel::kWarp ? 32 * plan.teams : 128 * plan.teams + 32 * producers(problem, plan));
}

// Of one warp, which holds only the columns that exist; or of one part of the warpgroup kernel.
constexpr int stage_bytes(const Problem& problem, const Plan& plan) {
  if (plan.kernel == Kernel::kWarp) {
    return warp_tiles(problem.tile_bytes) * problem.tile_bytes +
           std::min(problem.columns, plan.width) * kPaddedRowBytes;
  }
  return plan.teams * kTilesPerBlock * problem.tile_bytes + plan.width * kChunkRowBytes;
}

// Where a part receives the segments' sums for its share of the fragments.
constexpr int inbox_bytes(const Plan& plan) {
  const int fragments = plan.teams * kTilesPerBlock * plan.width / 8;
  return plan.segments == 1 ? 0 : ceil_div(fragments, plan.segments) * plan.segments * kFragmentBytes;
}

constexpr int part_bytes(const Problem& problem, const Plan& plan) {
  constexpr int kBarrierBytes = 8 * (2 * kMaxStages + 1);
  const int ring = plan.stages * stage_bytes(problem, plan);
  if (plan.kernel == Kernel::kWarp) return plan.teams * ring;
  return ceil_div(ring + inbox_bytes(plan) + kBarrierBytes, kSwizzleBytes) * kSwizzleBytes;
}

constexpr int shared_bytes(const Problem& problem, const Plan& plan) {
  return plan.parts * part_bytes(problem, plan);
}

// How K is split. It must never see the row count or the GPU.
int choose_segments(int n, int k, int tile_bytes);

// The plans of one kernel that are worth considering for a split. None, if that kernel cannot keep its order.
std::vector<Plan> candidates(const Problem& problem, const Gpu& gpu, Kernel kernel, int segments);

Plan choose_plan(const Problem& problem, const Gpu& gpu);

}  // namespace jax_nvfp4
