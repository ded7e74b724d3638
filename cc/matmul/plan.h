// (shape, format, GPU) -> launch plan. Pure host code. A plan decides who computes what, and never a bit.
#pragma once

#include <optional>
#include <vector>

#include "device/gpu.h"
#include "geometry.h"
#include "matmul/params.h"
#include "matmul/scheduler.h"
#include "matmul/split_k.h"

namespace jax_nvfp4 {

// What plans need to know of a format's policy (`formats/tile.cuh`).
struct FormatTraits {
  int tile_bytes;
  int code_bits;
  int weight_terms;  // MMAs per step. Two take twice the registers.
  int scale_steps;   // zero; or the MMA steps whose partial sums, which need registers too, share a scale

  constexpr bool scales_sums() const { return scale_steps > 0; }
  constexpr bool is_unquantized() const { return code_bits == 16; }
  constexpr bool is_float32() const { return code_bits == 32; }  // which has no tiles, and no plans
  // Whether the stored words are the MMA's operands, so that there is nothing to decode.
  constexpr bool is_verbatim() const { return is_unquantized() && weight_terms == 1; }

  auto operator<=>(const FormatTraits&) const = default;
};

template <class Policy>
constexpr FormatTraits kTraitsOf = {.tile_bytes = Policy::Tile::kBytes,
                                    .code_bits = Policy::Tile::kCodeBits,
                                    .weight_terms = Policy::kWeightTerms,
                                    .scale_steps = Policy::kScaleSteps};

struct Problem {
  int m, n, k;
  FormatTraits format;
  bool two_terms;        // whether each row of activations is two of the M rows
  bool may_normalize;    // whether the kernel should apply the activations' RMSNorm itself, if it can
  bool tma_stores;       // whether TMA can store the results
  int head_dim;          // zero, unless the kernel is to finish `fused_qkv`'s heads
  int listed_row_tiles;  // zero, unless the row tiles are listed in device memory: then the list's length

  constexpr int blocks() const { return ceil_div(n, kBlockN); }
  constexpr int chunks() const { return ceil_div(k, kChunkK); }
  constexpr int longest_segment(int segments) const { return ceil_div(chunks(), segments); }  // in chunks

  auto operator<=>(const Problem&) const = default;
};

enum class Kernel : int { kWarp, kMultistage, kWarpgroup, kWide };
constexpr const char* kKernelNames[] = {"warp", "multistage", "warpgroup", "wide"};

constexpr bool uses_wgmma(Kernel kernel) { return kernel == Kernel::kWarpgroup || kernel == Kernel::kWide; }

// A *consumer* decodes weights and multiplies: a warpgroup, or in the `mma.sync` kernels a warp.
struct Plan {
  Kernel kernel;
  int segments;         // of K, from `count_segments`
  int tile_m;           // the most rows that a CTA multiplies at once
  int consumers_n = 1;  // per CTA, with different outputs
  int consumers_k = 1;  // per CTA, with different segments
  int cluster_n = 1;    // CTAs of a cluster with different outputs: of one head, or from one read of x
  int cluster_k = 1;    // CTAs of a cluster with different segments
  int clusters_n = 0;   // along N
  int stages = 0;       // of the pipeline: chunks in flight
  int warp_tiles = 0;   // weight tiles of one warp, in the `mma.sync` kernels
  bool total_in_registers = false;  // whether the multistage kernel keeps its running total there
  bool makes_terms = false;         // whether the warpgroup kernel splits the activations into terms itself
  bool sums_in_ring = false;        // whether its reduction reuses the pipelines' memory, after a barrier

  constexpr int cluster() const { return cluster_n * cluster_k; }
};

constexpr int kTileMs[] = {8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 256};

// Each `tile_m` costs build time in every format, and some formats have no registers for the larger ones.
constexpr bool is_built(Kernel kernel, int tile_m, FormatTraits format) {
  if (kernel == Kernel::kWarp) return tile_m <= 16;
  int largest = kernel == Kernel::kWide ? 256 : 128;
  if (format.scales_sums()) {
    const bool one_set_of_partial_sums = format.scale_steps == kSteps && format.weight_terms == 1;
    largest /= kernel == Kernel::kWide && one_set_of_partial_sums ? 2 : 4;
  } else {
    largest /= format.weight_terms;
  }
  if (tile_m > largest) return false;
  if (kernel == Kernel::kWide) return tile_m >= 64 && tile_m != 80;
  const bool is_power_of_two = (tile_m & (tile_m - 1)) == 0;
  return is_power_of_two || !format.is_unquantized();  // memory hides a few spare rows of those
}

constexpr int count_row_tiles(const Problem& problem, const Plan& plan) {
  return problem.listed_row_tiles ? problem.listed_row_tiles : ceil_div(problem.m, plan.tile_m);
}

// Each is the work of one cluster.
constexpr int64_t count_tiles(const Problem& problem, const Plan& plan) {
  return int64_t{plan.clusters_n} * count_row_tiles(problem, plan);
}

// Whether one CTA sees all the rows, and they are known before the launch.
constexpr bool has_one_row_tile(const Problem& problem, int tile_m) {
  return !problem.listed_row_tiles && problem.m <= tile_m;
}

// The sizes that hold all the rows, or an equal share of them that is not too small.
std::vector<int> tile_ms_for(const Problem& problem, Kernel kernel);

int rows_per_tile(const Problem& problem, const Plan& plan);
ActivationSource activation_source(const Problem& problem, const Plan& plan);
int threads(const Plan& plan);
int shared_bytes(const Problem& problem, const Plan& plan);

// `listed` is null unless the problem has listed row tiles.
TileScheduler make_scheduler(const Problem& problem, const Plan& plan, const Gpu& gpu, const RowTile* listed);

// The plans of one kernel that are worth considering for a split. None, if that kernel cannot keep its order.
std::vector<Plan> candidates(const Problem& problem, const Gpu& gpu, Kernel kernel, int segments);

// There is always one, except for heads: they then take a launch of their own.
std::optional<Plan> choose_plan(const Problem& problem, const Gpu& gpu, int segments);

}  // namespace jax_nvfp4
