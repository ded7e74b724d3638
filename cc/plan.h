// (shape, format, GPU) -> launch plan. Pure host code.
#pragma once

#include <cstdint>

#include "geometry.h"
#include "matmul/params.h"

namespace jax_nvfp4 {

constexpr int kMaxSegments = 8;  // the largest portable cluster
constexpr int kMaxStages = 16;   // of the warpgroup kernel
constexpr int kMaxWarpStages = 4;
constexpr int kMaxWarps = 16;  // of the warp kernel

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
  int columns;       // rows times activation terms
  int tile_bytes;    // the format
  int weight_terms;  // MMAs per step
};

enum class Kernel : int { kWarp, kWarpgroup };

struct Plan {
  Kernel kernel;
  int segments;  // of K. The only field on which the result's bits depend.
  int width;     // columns per CTA
  int tiles;     // per warp
  int teams;     // per CTA, each with its own outputs: warpgroups, or sets of one warp per segment
  int groups;    // CTAs, or clusters, along N
  int stages;    // chunks in flight
};

// The warp kernel holds only the columns that exist.
constexpr int stage_bytes(const Problem& problem, const Plan& plan) {
  if (plan.kernel == Kernel::kWarp) {
    const int columns = problem.columns < plan.width ? problem.columns : plan.width;
    return plan.teams * plan.segments * (plan.tiles * problem.tile_bytes + columns * kPaddedRowBytes);
  }
  return plan.teams * plan.tiles * kTilesPerBlock * problem.tile_bytes + plan.width * kChunkRowBytes;
}

// Where a CTA of a cluster receives the segments' sums for its share of the fragments.
constexpr int inbox_bytes(const Plan& plan) {
  if (plan.kernel == Kernel::kWarp || plan.segments == 1) return 0;
  const int fragments = plan.teams * plan.tiles * kTilesPerBlock * plan.width / 8;
  return ceil_div(fragments, plan.segments) * plan.segments * kFragmentBytes;
}

constexpr int kBarrierBytes = 8 * (2 * kMaxStages + 2);

constexpr int shared_bytes(const Problem& problem, const Plan& plan) {
  return plan.stages * stage_bytes(problem, plan) + inbox_bytes(plan) +
         (plan.kernel == Kernel::kWarp ? 0 : kBarrierBytes);
}

constexpr int threads(const Plan& plan) {
  return plan.kernel == Kernel::kWarp ? 32 * plan.segments * plan.teams : 128 * plan.teams + 32;
}

// What the register file allows beside the producer warp.
constexpr int max_warpgroups(int tiles) { return tiles == 1 ? 4 : 3; }

// The tilings that are compiled. Each costs build time in every format, so there are only those that win.
constexpr bool is_built(Kernel kernel, int width, int tiles, int tile_bytes, int weight_terms) {
  if (kernel == Kernel::kWarp) return width <= 16 && (tiles == 1 || tile_bytes < 2048);
  return tiles == 1 || (width >= 32 && weight_terms == 1 && tile_bytes < 2048);
}

// How K is split. It must never see the row count or the GPU.
int choose_segments(int n, int k, int tile_bytes);

Plan choose_plan(const Problem& problem, const Gpu& gpu);

}  // namespace jax_nvfp4
