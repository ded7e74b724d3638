// The constants are fitted to the timings of `benchmarks/sweep.cu` on an H200, so as to rank plans rather
// than to predict them. Changing one may change how K is split, and so the last bits of results.
#include "cost.h"

namespace jax_nvfp4 {
namespace {

// For a warpgroup's chunk, on an SM that has enough of them to stay busy.
constexpr double kDecode = 117;
constexpr double kDecode16Bit = 139;
constexpr double kDecodeHeavy = 200;
constexpr double kDecodeGrouped = 138;
constexpr double kPerColumn = 2.13;
constexpr double kPerColumnGrouped = 5.96;
constexpr double kStallShared = 52.5;  // over the warpgroups on the SM
constexpr double kStall = 91.1;        // what a warpgroup adds by itself

constexpr double kCrowding = 0.333;  // the chance that an SM's next CTA is one of the larger too

// Memory.
constexpr double kHeld = 1.38;                // stages that are not in flight
constexpr double kShallow = 186;              // the odd late chunk, which a deeper ring hides
constexpr double kPerCacheKilobyte = 0.0853;  // from L2
constexpr double kPerKilobyte = 0.229;        // from device memory

// Around the main loop.
constexpr double kLaunch = 875;
constexpr double kPerCta = 570;
constexpr double kPerWarpgroup = 11.8;
constexpr double kPerFirstKilobyte = 7.02;  // of the first loads, which delay each other
constexpr double kPerEarlyStage = 223;      // issued before paired activations are
constexpr double kCluster = 174;
constexpr double kPerClusterCta = 33.7;
constexpr double kStore = 7.24;     // a block's column
constexpr double kReduce = 6.62;    // the same, for each segment
constexpr double kSend = 8.33;      // and more in a cluster
constexpr double kExposed = 0.751;  // the share of all this that another CTA on the SM does not hide

// Making two terms of a chunk's activations in a producer.
constexpr double kSplit = 203;
constexpr double kSplitPerColumn = 100;

// `fused_qkv`'s epilogue.
constexpr double kHeads = 751;

int most_resident(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  const int registers = plan.width <= 16 && !problem.head_dim ? 64 + plan.width : plan.width <= 80 ? 96 : 128;
  const int fit =
      std::min(gpu.shared_bytes / shared_bytes(problem, plan), 65536 / registers / threads(problem, plan));
  return std::max(fit, 1);
}

}  // namespace

int64_t ctas_per_sm(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  const int64_t wanted = count_tiles(problem, plan), fit = most_resident(problem, plan, gpu);
  const auto room = [&](int resident) {
    if (plan.cluster() <= 2) return std::max(1, gpu.sms / plan.cluster() * resident);
    int clusters = 0;  // a larger one stays within one of these groups of a Hopper's 132 SMs
    for (int sms : {18, 18, 16, 16, 16, 16, 16, 8}) clusters += sms * resident / plan.cluster();
    return std::max(1, clusters * gpu.sms / 132);
  };
  const int64_t full_waves = (wanted - 1) / room(fit);
  int last = 1;
  while (room(last) < wanted - full_waves * room(fit)) ++last;
  return full_waves * fit + last;
}

double warpgroup_nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  const int blocks = ceil_div(problem.n, kBlockN), chunks = ceil_div(problem.k, kChunkK);
  const int64_t ctas = ctas_per_sm(problem, plan, gpu);
  const int64_t resident = std::min<int64_t>(most_resident(problem, plan, gpu), ctas);
  const double waves = ceil_div(ctas, resident), run = run_of(problem, plan.segments);
  const double usual_teams = double(blocks) / (plan.groups * plan.sharers);
  const double teams =
      usual_teams + (plan.teams - usual_teams) * std::min(1.0, (1 + (resident - 1) * kCrowding) / ctas);

  const double decode = problem.grouped              ? kDecodeGrouped
                        : problem.heavy              ? kDecodeHeavy
                        : problem.tile_bytes == 4096 ? kDecode16Bit
                                                     : kDecode;
  const double multiply =
      plan.width * (problem.grouped ? kPerColumnGrouped : kPerColumn) * (1 + problem.heavy);
  const double step = std::sqrt(decode * decode + multiply * multiply);
  const double block_kilobytes = kTilesPerBlock * problem.tile_bytes / 1e3;
  const double span = span_of(problem, plan), column_kilobytes = span * kChunkRowBytes / 1e3;
  const double copies = double(count_tiles(problem, plan)) * chunks *
                        (plan.sharers * teams * block_kilobytes + plan.sharers * column_kilobytes);
  const double held = is_eager(problem.tile_bytes, problem.heavy, plan.width) ? 0 : kHeld;
  const double streaming = slowest({
      ctas * run * plan.parts * teams * (step + kStallShared / (resident * plan.parts * teams)),
      waves * run * (step + kStall),
      copies * kPerCacheKilobyte,
      plan.splits * waves * run * (kSplit + problem.columns * kSplitPerColumn) / producers(problem, plan),
      block_kilobytes * blocks * chunks * kPerKilobyte,
  });

  const double first_kilobytes = resident * plan.stages * plan.parts * teams * block_kilobytes;
  const bool clustered = plan.cluster() > 1;
  const double sums = plan.segments == 1 ? kStore : plan.parts * (kReduce + clustered * kSend);
  const double ends = kPerCta + plan.parts * teams * kPerWarpgroup + first_kilobytes * kPerFirstKilobyte +
                      problem.paired * plan.stages * kPerEarlyStage +
                      clustered * (kCluster + plan.cluster() * kPerClusterCta) + span * teams * sums +
                      (problem.head_dim > 0) * kHeads;
  return kLaunch + run * waves * kShallow / (plan.stages - held) +
         (problem.paired && !plan.splits) * kSplitLaunch + streaming +
         ends * (resident == 1 ? ctas : 1 + (ctas - 1) * kExposed / resident);
}

}  // namespace jax_nvfp4
