// The constants are nanoseconds, fitted by least squares to `benchmarks/sweep.cu` on an H200. Changing one
// may change how K is split, and so the last bits of results.
#include "cost.h"

#include <cmath>

namespace jax_nvfp4 {
namespace {

// For a warpgroup's chunk, on an SM that has enough of them to stay busy.
constexpr double kDecode = 150;
constexpr double kDecodeNothing = 100;
constexpr double kDecodeGrouped = 199;
constexpr double kPerColumn = 2.18;
constexpr double kPerColumnGrouped = 5.68;
constexpr double kStall = 66.8;  // what a warpgroup adds by itself

// Memory.
constexpr double kLatency = 1160;
constexpr double kLatencyPerKilobyte = 4.09;
constexpr double kHeld = 0.47;  // stages that are not in flight
constexpr double kHeldEager = 0.922;
constexpr double kHeldWide = 0.00641;
constexpr double kPerCacheKilobyte = 0.068;  // from L2
constexpr double kPerKilobyte = 0.239;       // from device memory
constexpr double kPerSmKilobyte = 3.16;      // into one SM

// Around the main loop.
constexpr double kLaunch = 2460;
constexpr double kPerCta = 72.3;
constexpr double kPerWarpgroup = 0.426;
constexpr double kPerStageKilobyte = 5.98;  // of the first loads, which delay each other
constexpr double kCluster = 332;
constexpr double kPerClusterCta = 23.9;
constexpr double kStore = 2;       // a block's column
constexpr double kReduce = 2.33;   // the same, for each segment
constexpr double kSend = 8.44;     // and more in a cluster
constexpr double kExposed = 1.07;  // the share of all this that another CTA on the SM does not hide

// Making two terms of the activations: a producer's chunk, or a kernel before.
constexpr double kSplit = 597;
constexpr double kSplitPerColumn = 37.3;
constexpr double kSplitLaunch = 329;

// `fused_qkv`'s epilogue.
constexpr double kHeads = 600;
constexpr double kHeadsPerColumn = 5;  // of a block
constexpr double kWideHeadsPerColumn = 10;

// The wide kernel.
constexpr double kWideLaunch = 3170;
constexpr double kWideDecode = 176;
constexpr double kWidePerColumn = 2.03;
constexpr double kWideCluster = 200;
constexpr double kWidePerTile = 82.2;
constexpr double kWideStore = 4.18;
constexpr double kWidePerSegment = 204;

// Close to the largest, but a second limit that comes near it does slow a kernel down.
double slowest(std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times) sum += (time * time) * (time * time) * (time * time) * (time * time);
  return std::sqrt(std::sqrt(std::sqrt(sum)));
}

int64_t count_ctas(const Problem& problem, const Plan& plan) {
  return int64_t{plan.groups} * ceil_div(problem.columns, plan.width);
}

}  // namespace

int64_t ctas_per_sm(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  // A cluster of more than two stays within one of these groups of a Hopper's 132 SMs.
  int clusters = 0;
  for (int sms : {18, 18, 16, 16, 16, 16, 16, 8}) clusters += sms / plan.cluster();
  return ceil_div(count_ctas(problem, plan),
                  std::max(1, plan.cluster() > 2 ? clusters * gpu.sms / 132 : gpu.sms / plan.cluster()));
}

double nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  const bool wide = plan.kernel == Kernel::kWide;
  const int blocks = ceil_div(problem.n, kBlockN), chunks = ceil_div(problem.k, kChunkK);
  const int64_t ctas = ctas_per_sm(problem, plan, gpu);
  const int registers = plan.width <= 16 && !problem.head_dim ? 64 + plan.width : plan.width <= 80 ? 96 : 128;
  const int64_t fit =
      std::min(gpu.shared_bytes / shared_bytes(problem, plan), 65536 / registers / threads(problem, plan));
  const int64_t resident = wide ? 1 : std::clamp<int64_t>(fit, 1, ctas);
  const double waves = ceil_div(ctas, resident), run = wide ? chunks : run_of(problem, plan.segments);
  const double teams = ctas > 2 && !wide ? double(blocks) / (plan.groups * plan.sharers) : plan.teams;

  const double decode = problem.grouped                                ? kDecodeGrouped
                        : problem.tile_bytes == 4096 && !problem.heavy ? kDecodeNothing
                        : wide                                         ? kWideDecode
                                                                       : kDecode;
  const double multiply = plan.width *
                          (problem.grouped ? kPerColumnGrouped
                           : wide          ? kWidePerColumn
                                           : kPerColumn) *
                          (1 + problem.heavy);
  const double step = std::sqrt(decode * decode + multiply * multiply);
  const double block_kilobytes = kTilesPerBlock * problem.tile_bytes / 1e3;
  const double span = span_of(problem, plan), column_kilobytes = span * kChunkRowBytes / 1e3;
  const double stage_kilobytes = plan.parts * (teams * block_kilobytes + column_kilobytes);
  const double copies =
      double(count_ctas(problem, plan)) * chunks *
      (plan.sharers * teams * block_kilobytes + (wide ? 1 : plan.sharers) * column_kilobytes);
  const double held = wide                                                      ? kHeldWide
                      : is_eager(problem.tile_bytes, problem.heavy, plan.width) ? kHeldEager
                                                                                : kHeld;
  const double streaming = slowest({
      ctas * run * plan.parts * teams * step,
      waves * run * (step + kStall),
      waves * run * (kLatency + stage_kilobytes * kLatencyPerKilobyte) / (plan.stages - held),
      ctas * run * stage_kilobytes * kPerSmKilobyte,
      copies * kPerCacheKilobyte,
      plan.splits * waves * run * (kSplit + problem.columns * kSplitPerColumn) / producers(problem, plan),
      block_kilobytes * blocks * chunks * kPerKilobyte,
  });
  if (wide)
    return kWideLaunch + problem.paired * kSplitLaunch + (plan.sharers - 1) * kWideCluster + streaming +
           ctas * (kWidePerTile + span * teams * (problem.head_dim ? kWideHeadsPerColumn : kWideStore) +
                   plan.segments * kWidePerSegment);

  const bool clustered = plan.cluster() > 1;
  const double sums = plan.segments == 1 ? kStore : plan.parts * (kReduce + clustered * kSend);
  const double ends = kPerCta + plan.parts * teams * kPerWarpgroup +
                      plan.stages * stage_kilobytes * kPerStageKilobyte +
                      clustered * (kCluster + plan.cluster() * kPerClusterCta) + plan.width * teams * sums +
                      (problem.head_dim ? kHeads + span * teams * kHeadsPerColumn / plan.splitters() : 0);
  return kLaunch + (problem.paired && !plan.splits) * kSplitLaunch + streaming +
         ends * (resident == 1 ? ctas : 1 + (ctas - 1) * kExposed / resident);
}

}  // namespace jax_nvfp4
