// The multistage kernel's sizes and plans: what the host and `multistage_kernel.cuh` agree on.
#pragma once

#include "device/divisor.h"
#include "matmul/plan.h"

namespace jax_nvfp4::multistage {

constexpr int kMaxStages = 5;

// What a kernel is compiled for: a CTA's rows, and the weight tiles of each warp.
struct Tiling {
  int tile_m, warp_tiles;
  bool total_in_registers = false;  // see `RunningTotal`

  constexpr int warps_m() const { return tile_m > 64 ? 2 : 1; }       // that share a strip
  constexpr int fragments() const { return tile_m / warps_m() / 8; }  // of a warp, along M

  // A pipeline copies a chunk's rows in *turns*, in which each warp takes two. Four warps for each share of
  // the rows need the usual number, and no plan has so few warps as to need more than the most.
  constexpr int usual_turns() const { return fragments(); }
  constexpr int most_turns() const { return std::min(tile_m / 2, 16); }

  // A chunk's copies are issued in so many parts. All at once they would hold up the loads of a large tile's
  // operands, but every part costs a few instructions.
  constexpr int copy_parts() const {
    if (tile_m <= 16) return 1;
    return warp_tiles <= 2 ? 2 : 4;
  }

  // The `FragC` that a lane holds.
  constexpr int accumulators(FormatTraits format) const {
    const int partial_sums = format.scales_sums() ? format.weight_terms : 0;
    return (1 + partial_sums + total_in_registers) * warp_tiles * fragments();
  }

  // What the register file allows a CTA.
  constexpr int most_warps(FormatTraits format) const {
    if (accumulators(format) <= 8) return 16;
    return accumulators(format) <= 16 ? 12 : 8;
  }

  bool operator==(const Tiling&) const = default;
};

constexpr Tiling kTilings[] = {
    {.tile_m = 8, .warp_tiles = 1},   {.tile_m = 16, .warp_tiles = 1},
    {.tile_m = 16, .warp_tiles = 2},  {.tile_m = 32, .warp_tiles = 2},
    {.tile_m = 64, .warp_tiles = 2},  {.tile_m = 64, .warp_tiles = 2, .total_in_registers = true},
    {.tile_m = 64, .warp_tiles = 4},  {.tile_m = 128, .warp_tiles = 2},
    {.tile_m = 128, .warp_tiles = 4},
};

// Each tiling costs build time in every format.
constexpr bool is_built(Tiling tiling, FormatTraits format) {
  if (tiling.total_in_registers) return !format.scales_sums() && !format.is_unquantized();
  if (tiling.warp_tiles == 1 || tiling.tile_m == 32) return true;
  // Partial sums leave no registers for the largest.
  if (format.scales_sums()) return tiling.tile_m == 64 && tiling.warp_tiles == 2 && format.weight_terms == 1;
  // Tiles of 128 rows halve the loads of weights, which pays only where those outweigh the activations.
  if (format.is_unquantized()) return tiling.tile_m == 128 || (tiling.tile_m == 64 && tiling.warp_tiles == 2);
  return tiling.tile_m <= 64;
}

// A plan, as the kernel reads it.
struct Layout {
  Partition segment_chunks;
  Divisor cluster_k;
  int segments_per_pipeline;  // all of them, or one
  int chunks;                 // of all of K
  int last_strip;
  int stages;
  int weight_bytes;  // of a stage, where its activations follow
  int stage_bytes, pipeline_bytes;
  int turns;  // see `Loader`
  Divisor rows_per_turn;
  int64_t inputs_per_turn;
  int64_t inputs_to_next_chunk;  // from the last of the usual turns
};

Layout make_layout(const Problem& problem, const Plan& plan);
std::vector<Plan> plans(const Problem& problem, int segments);

constexpr Tiling tiling_of(const Plan& plan) {
  return {
      .tile_m = plan.tile_m, .warp_tiles = plan.warp_tiles, .total_in_registers = plan.total_in_registers};
}

}  // namespace jax_nvfp4::multistage
