// The constants are nanoseconds, fitted by least squares to `benchmarks/sweep.cu` on an H200. Changing one
// may change how K is split, and so the last bits of results.
#include "cost.h"

#include <cmath>

namespace jax_nvfp4 {
namespace {

// For a warpgroup's chunk, on an SM that has enough of them to stay busy.
constexpr double kDecode = 140;
constexpr double kDecodeGrouped = 180;
constexpr double kPerColumn = 2.7;
constexpr double kPerColumnGrouped = 8;
constexpr double kStall = 55;  // what a warpgroup adds by itself

// Memory.
constexpr double kLatency = 500;
constexpr double kPerKilobyte = 0.22;  // from device memory
constexpr double kPerSmKilobyte = 10;  // into one SM

// Around the main loop.
constexpr double kLaunch = 1500;
constexpr double kPerCta = 900;
constexpr double kPerWarpgroup = 30;
constexpr double kPerStageKilobyte = 2;  // of the first loads, which delay each other
constexpr double kCluster = 100;
constexpr double kPerClusterCta = 30;
constexpr double kStore = 2;      // a block's column
constexpr double kReduce = 2;     // the same, for each segment
constexpr double kSend = 2;       // and more in a cluster
constexpr double kExposed = 0.5;  // the share of all this that another CTA on the SM does not hide

// The wide kernel.
constexpr double kWideLaunch = 2800;
constexpr double kWidePerColumn = 2.6;
constexpr double kWidePerTile = 300;
constexpr double kWideStore = 4;
constexpr double kWidePerSegment = 50;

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
  // A cluster stays within a group of SMs, and the groups' sizes are not multiples of much.
  const int usable = plan.cluster() > 2 ? gpu.sms * 10 / 11 : gpu.sms;
  return ceil_div(count_ctas(problem, plan), std::max(1, usable / plan.cluster()));
}

double nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  const bool wide = plan.kernel == Kernel::kWide;
  const int blocks = ceil_div(problem.n, kBlockN), chunks = ceil_div(problem.k, kChunkK);
  const int64_t ctas = ctas_per_sm(problem, plan, gpu);
  const int registers = plan.width <= 16 && !problem.head_dim ? 72 : plan.width <= 64 ? 96 : 128;
  const int64_t fit =
      std::min(gpu.shared_bytes / shared_bytes(problem, plan), 65536 / registers / threads(problem, plan));
  const int64_t resident = wide ? 1 : std::clamp<int64_t>(fit, 1, ctas);
  const double waves = ceil_div(ctas, resident), run = wide ? chunks : run_of(problem, plan.segments);
  const double teams = ctas > 2 && !wide ? double(blocks) / plan.groups : plan.teams;

  const double decode = problem.grouped ? kDecodeGrouped : kDecode;
  const double multiply = plan.width *
                          (problem.grouped ? kPerColumnGrouped
                           : wide          ? kWidePerColumn
                                           : kPerColumn) *
                          (1 + problem.heavy);
  const double step = std::sqrt(decode * decode + multiply * multiply);
  const double block_kilobytes = kTilesPerBlock * problem.tile_bytes / 1e3;
  const double stage_kilobytes =
      plan.parts * (teams * block_kilobytes + std::min(problem.columns, plan.width) * kChunkRowBytes / 1e3);
  const double streaming = slowest({
      ctas * run * plan.parts * teams * step,
      waves * run * (step + kStall),
      waves * run * (step * teams * plan.parts / plan.stages + kLatency / (plan.stages - !wide * 0.5)),
      ctas * run * stage_kilobytes * kPerSmKilobyte,
      block_kilobytes * blocks * chunks * kPerKilobyte,
  });
  if (wide)
    return kWideLaunch + streaming +
           ctas * (kWidePerTile + plan.width * teams * kWideStore + plan.segments * kWidePerSegment);

  const bool clustered = plan.cluster() > 1;
  const double sums = plan.segments == 1 ? kStore : plan.parts * (kReduce + clustered * kSend);
  const double ends = kPerCta + plan.parts * teams * kPerWarpgroup +
                      plan.stages * stage_kilobytes * kPerStageKilobyte +
                      clustered * (kCluster + plan.cluster() * kPerClusterCta) + plan.width * teams * sums;
  return kLaunch + streaming + ends * (resident == 1 ? ctas : 1 + (ctas - 1) * kExposed / resident);
}

}  // namespace jax_nvfp4
