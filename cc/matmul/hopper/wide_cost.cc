// On the scale of the warpgroup kernel's costs, against which these are ranked.
#include "matmul/cost.h"
#include "matmul/hopper/wide_plan.h"

namespace jax_nvfp4 {
namespace {

// For a warpgroup's chunk.
constexpr double kDecode = 205;
constexpr double kPerRow = 2.1;
constexpr double kPerRowScalingSums = 5.8;
constexpr double kStall = 47;  // what the other warpgroup would hide

// Memory.
constexpr double kLateChunk = 54;       // the odd one, which a deeper pipeline hides
constexpr double kPerSmKilobyte = 7.3;  // into one SM
constexpr double kPerL2Kilobyte = 0.081;
constexpr double kPerDramKilobyte = 0.245;
constexpr double kReadTogether = 1.4;  // how much longer that takes when several SMs ask at once

// Around the main loop.
constexpr double kLaunch = 2920;
constexpr double kCluster = 315;
constexpr double kPerTile = 440;
constexpr double kSend = 5;  // a row of one segment, to the cluster's other CTA

// To finish a block's row.
double finish_time(const Problem& problem) {
  constexpr double kHeads = 14, kThroughTma = 2.2, kFromRegisters = 10.3;
  if (problem.head_dim) return kHeads;
  return problem.tma_stores ? kThroughTma : kFromRegisters;
}

}  // namespace

double wide_nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  const FormatTraits format = problem.format;
  const double tiles = count_tiles(problem, plan), halved = wide::halved_tiles(problem, plan, gpu);
  const double whole_waves = std::ceil((tiles - halved) / (gpu.sms / plan.cluster()));
  const double half_waves = halved > 0;
  const int chunks = problem.chunks(), rows = rows_per_tile(problem, plan);
  const double block_kilobytes = kTilesPerBlock * format.tile_bytes / 1e3;
  const double row_kilobytes = rows * kChunkRowBytes / 1e3;

  // The main loop, under each of its limits.
  const double per_row = format.scales_sums() ? kPerRowScalingSums : kPerRow;
  const double step = chunk_time(kDecode, plan.tile_m * per_row * format.weight_terms);
  const auto chunk = [&](int blocks) {
    const double by_loads = (blocks * block_kilobytes + row_kilobytes) * kPerSmKilobyte;
    return slowest({blocks * step, step + kStall, by_loads}) + kLateChunk / (plan.stages - 1);
  };
  const double by_sm =
      ceil_div(chunks, plan.cluster_k) * (whole_waves * chunk(wide::kConsumers) + half_waves * chunk(1));
  const double l2_kilobytes =
      tiles * plan.cluster_n * wide::kConsumers * block_kilobytes + (tiles + halved) * row_kilobytes;
  const double by_dram = block_kilobytes * problem.blocks() * chunks * kPerDramKilobyte *
                         (problem.m > plan.tile_m ? kReadTogether : 1);
  const double main_loop = slowest({by_sm, chunks * l2_kilobytes * kPerL2Kilobyte, by_dram});

  const double sends = plan.cluster_k > 1 ? plan.segments / 2 * plan.tile_m * kSend : 0;
  const double stored_blocks = whole_waves * wide::kConsumers / plan.cluster_k + half_waves;
  return kLaunch + (plan.cluster() > 1) * kCluster + problem.two_terms * kTermsLaunch + main_loop +
         (whole_waves + half_waves) * (kPerTile + sends) + stored_blocks * rows * finish_time(problem);
}

}  // namespace jax_nvfp4
