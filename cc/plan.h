// (shape, format, GPU) -> launch plan. Pure host code.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "geometry.h"
#include "gpu.h"
#include "matmul/params.h"

namespace jax_nvfp4 {

constexpr int kMaxCluster = 8;  // the largest portable one
constexpr int kMaxSegments = 16;
constexpr int kMaxStages = 16;
constexpr int kBarrierBytes = 8 * (2 * kMaxStages + 2);
constexpr int kMaxWarpStages = 4;
constexpr int kMaxWarps = kMaxSegments;  // of the warp kernel
constexpr int kWideTeams = 2;
constexpr int kWidestTotal = 192;  // beyond it, the wide kernel has no registers for a running total
constexpr int kStagedColumns = 32;

// What the warpgroup kernel does by itself, in place of a kernel before it. Every CTA repeats the work.
constexpr int kWidestSplit = 16;  // columns of terms
constexpr int kWidestNorm = 8,
              kLongestFusedNorm = 8192;  // the width, of which one row exists, and its features

// The tensor cores truncate their sums, so a run's error grows with its length. This many chunks stay well
// inside the accuracy that we promise.
constexpr int kLongestRun = 64;

struct Problem {
  int n, k;
  int columns;  // rows times activation terms
  bool paired;  // whether there are two terms
  int tile_bytes;
  bool grouped;  // whether the format scales sums rather than weights
  bool heavy;    // whether its decoded weights take twice the registers
  bool norm;     // whether the kernel should normalize the activations, if it can
  int head_dim;  // zero, unless the kernel is to finish `fused_qkv`'s heads
  bool staged;   // whether the copy engine can store the outputs
};

enum class Kernel : int { kWarp, kWarpgroup, kWide };
constexpr const char* kKernelNames[] = {"warp", "warpgroup", "wide"};

struct Plan {
  Kernel kernel;
  int segments;             // of K. The only field on which the result's bits depend.
  int parts;                // segments that a CTA computes side by side
  int width;                // columns of the MMA
  int teams;                // per CTA, each with its own outputs: a warpgroup, or a warp, for every part
  int groups;               // clusters along N
  int stages;               // chunks in flight
  int sharers = 1;          // CTAs of a cluster with different outputs: of one head, or from one read of x
  bool splits = false;      // whether the warpgroup kernel makes the terms of paired activations itself
  bool alternates = false;  // whether two CTAs of the wide kernel take the segments in turn

  // CTAs that hold the segments between them.
  constexpr int splitters() const { return kernel == Kernel::kWarpgroup ? segments / parts : 1 + alternates; }
  constexpr int cluster() const { return splitters() * sharers; }
};

constexpr int kWidths[] = {8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 256};

// Each width costs build time in every format, and some formats need the registers.
constexpr bool is_built(Kernel kernel, int width, int tile_bytes, bool grouped, bool heavy) {
  const bool is_power_of_two = (width & (width - 1)) == 0;
  if (kernel == Kernel::kWarp) return width <= 16;
  if (kernel == Kernel::kWarpgroup)
    return (is_power_of_two || tile_bytes < 4096) && width <= (grouped ? 32 : heavy ? 64 : 128);
  return width >= 64 && width != 80 && width <= (grouped ? 64 : heavy ? 128 : 256);
}

// What the register file allows the warpgroup kernel, beside the producers.
constexpr int most_warpgroups(int width) { return width <= 80 ? 4 : 3; }

// Whether the warpgroup kernel frees a chunk as soon as it can, at the price of a wait: where only memory
// holds it up.
constexpr bool is_eager(int tile_bytes, bool heavy, int width) {
  return tile_bytes == 4096 && !heavy && width <= 64;
}

// Per warp of the warp kernel. Two tiles share one read of the activations.
constexpr int warp_tiles(int tile_bytes) { return tile_bytes < 2048 ? 2 : 1; }

constexpr Dtype normalized_dtype(Dtype x) { return x == Dtype::kF16 ? x : Dtype::kBf16; }

constexpr Source source_of(const Problem& problem, const Plan& plan) {
  if (plan.kernel != Kernel::kWarpgroup || problem.columns > plan.width) return Source::kCopied;
  if (problem.paired) return plan.splits ? Source::kSplit : Source::kCopied;
  const bool small = problem.columns == 1 && problem.k <= kLongestFusedNorm;
  return problem.norm && small ? Source::kNormalized : Source::kCopied;
}

// Columns per CTA. The copy engine is slow at rows that do not exist, so the CTAs share the columns evenly.
constexpr int span_of(const Problem& problem, const Plan& plan) {
  const int unit = plan.kernel == Kernel::kWide && plan.sharers > 1 ? 8 * plan.sharers : 1 + problem.paired;
  const int share = ceil_div(problem.columns, ceil_div(problem.columns, plan.width));
  return plan.kernel == Kernel::kWarp ? plan.width : ceil_div(share, unit) * unit;
}

// Tiles of the wide kernel, or clusters of the warpgroup kernel.
constexpr int64_t count_tiles(const Problem& problem, const Plan& plan) {
  return int64_t{plan.groups} * ceil_div(problem.columns, plan.width);
}

// How many of its last tiles the wide kernel cuts in two, because the halves too fit into one wave. A tile
// of heads is cut only if all are, since the teams share the memory that their heads go through.
constexpr int halved_tiles(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  const int64_t tiles = count_tiles(problem, plan), wave = gpu.sms / plan.cluster(), last = tiles % wave;
  const bool whole = plan.alternates || problem.head_dim > kBlockN || (problem.head_dim && last < tiles);
  return !whole && 2 * last <= wave ? last : 0;
}

// The longest segment, in chunks.
constexpr int run_of(const Problem& problem, int segments) {
  return ceil_div(ceil_div(problem.k, kChunkK), segments);
}

// Producer warps per part.
constexpr int producers(const Problem& problem, const Plan& plan) {
  return source_of(problem, plan) == Source::kSplit ? std::min(4 / plan.parts, plan.stages) : 1;
}

constexpr int threads(const Problem& problem, const Plan& plan) {
  if (plan.kernel == Kernel::kWide) return 128 * (kWideTeams + 1);
  return plan.parts *
         (plan.kernel == Kernel::kWarp ? 32 * plan.teams : 128 * plan.teams + 32 * producers(problem, plan));
}

// Of one warp of the warp kernel, which holds only the columns that exist.
constexpr int warp_stage_bytes(const Problem& problem, const Plan& plan) {
  return warp_tiles(problem.tile_bytes) * problem.tile_bytes +
         std::min(problem.columns, plan.width) * kPaddedRowBytes;
}

constexpr int weight_stage_bytes(const Problem& problem, const Plan& plan) {
  return plan.teams * kTilesPerBlock * problem.tile_bytes;
}

// Chunks of activations that a part holds.
constexpr int slots(const Problem& problem, const Plan& plan) {
  return source_of(problem, plan) == Source::kNormalized ? run_of(problem, plan.segments) : plan.stages;
}

// Two columns' sums for `teams` blocks, padded against bank conflicts.
constexpr int line_bytes(int teams) { return 8 * kBlockN * teams + 32; }

// Where a part receives sums from other warps.
constexpr int inbox_bytes(const Problem& problem, const Plan& plan) {
  if (plan.alternates) return kTilesPerBlock * plan.width / 8 * kFragmentBytes;
  if (plan.kernel == Kernel::kWide) return problem.head_dim ? kStagedColumns / 2 * line_bytes(plan.teams) : 0;
  if (problem.head_dim)
    return ceil_div(plan.width / 2, plan.cluster()) * plan.splitters() *
           line_bytes(problem.head_dim / kBlockN);
  const int fragments = plan.teams * kTilesPerBlock * plan.width / 8;
  return plan.segments == 1 ? 0 : ceil_div(fragments, plan.segments) * plan.segments * kFragmentBytes;
}

constexpr int part_bytes(const Problem& problem, const Plan& plan) {
  constexpr int kSquaresBytes = 4 * kLongestFusedNorm / kNormPiece;
  if (plan.kernel == Kernel::kWarp) return plan.teams * plan.stages * warp_stage_bytes(problem, plan);
  const int ring =
      slots(problem, plan) * plan.width * kChunkRowBytes + plan.stages * weight_stage_bytes(problem, plan);
  return ceil_div(ring + inbox_bytes(problem, plan) + kBarrierBytes + kSquaresBytes, kSwizzleBytes) *
         kSwizzleBytes;
}

constexpr int shared_bytes(const Problem& problem, const Plan& plan) {
  return plan.parts * part_bytes(problem, plan);
}

// How K is split. It reads N, K and the format's tile size, and never the row count or the GPU.
int choose_segments(int n, int k, int tile_bytes);

// The plans of one kernel that are worth considering for a split. None, if that kernel cannot keep its order.
std::vector<Plan> candidates(const Problem& problem, const Gpu& gpu, Kernel kernel, int segments);

// There is always one, except for heads: they then take a launch of their own.
std::optional<Plan> choose_plan(const Problem& problem, const Gpu& gpu, int segments);

}  // namespace jax_nvfp4
