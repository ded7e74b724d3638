// The constants are fitted to the timings of `benchmarks/sweep.cu` on an H200, on the scale of the warpgroup
// kernel's, against which they are ranked.
#include "cost.h"

namespace jax_nvfp4 {
namespace {

// For a team's chunk.
constexpr double kDecode = 205;
constexpr double kPerColumn = 2.1;
constexpr double kPerColumnGrouped = 5.8;
constexpr double kStall = 47;  // what another team would hide

// Memory.
constexpr double kShallow = 54;              // the odd late chunk, which a deeper ring hides
constexpr double kPerOwnKilobyte = 7.3;      // into one SM
constexpr double kPerCacheKilobyte = 0.081;  // from L2
constexpr double kPerKilobyte = 0.245;       // from device memory
constexpr double kReadTogether = 1.4;        // how much longer that takes when several SMs ask at once

// Around the main loop.
constexpr double kLaunch = 2920;
constexpr double kCluster = 315;
constexpr double kPerTile = 440;
constexpr double kRelay = 5;  // a column of one segment, between splitters

// A block's column.
constexpr double kStage = 2.2;
constexpr double kStore = 10.3;
constexpr double kHeads = 14;

}  // namespace

double wide_nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  const double tiles = count_tiles(problem, plan), halved = halved_tiles(problem, plan, gpu);
  const double whole_waves = std::ceil((tiles - halved) / (gpu.sms / plan.cluster())),
               half_waves = halved > 0;
  const int chunks = ceil_div(problem.k, kChunkK), span = span_of(problem, plan);
  const double block_kilobytes = kTilesPerBlock * problem.tile_bytes / 1e3,
               column_kilobytes = span * kChunkRowBytes / 1e3;

  const double multiply =
      plan.width * (problem.grouped ? kPerColumnGrouped : kPerColumn) * (1 + problem.heavy);
  const double step = std::sqrt(kDecode * kDecode + multiply * multiply);
  const auto chunk = [&](int teams) {
    return slowest({teams * step, step + kStall,
                    (teams * block_kilobytes + column_kilobytes) * kPerOwnKilobyte}) +
           kShallow / (plan.stages - 1);
  };
  const double copies =
      tiles * plan.sharers * kWideTeams * block_kilobytes + (tiles + halved) * column_kilobytes;
  const double streaming = slowest({
      ceil_div(chunks, plan.splitters()) * (whole_waves * chunk(kWideTeams) + half_waves * chunk(1)),
      chunks * copies * kPerCacheKilobyte,
      block_kilobytes * ceil_div(problem.n, kBlockN) * chunks * kPerKilobyte *
          (problem.columns > plan.width ? kReadTogether : 1),
  });

  const double relays = plan.alternates * plan.segments / 2 * plan.width * kRelay;
  const double stored_blocks = whole_waves * kWideTeams / plan.splitters() + half_waves;
  const double store = problem.head_dim ? kHeads : problem.staged ? kStage : kStore;
  return kLaunch + (plan.cluster() > 1) * kCluster + problem.paired * kSplitLaunch + streaming +
         (whole_waves + half_waves) * (kPerTile + relays) + stored_blocks * span * store;
}

}  // namespace jax_nvfp4
