#include "matmul/cost.h"
#include "matmul/hopper/warpgroup_plan.h"

namespace jax_nvfp4 {
namespace {

// For a warpgroup's chunk, on an SM that has enough of them to stay busy.
constexpr double kDecode = 117;
constexpr double kDecodeVerbatim = 139;
constexpr double kDecodeTwoTerms = 200;
constexpr double kDecodeScalingSums = 138;
constexpr double kPerRow = 2.13;
constexpr double kPerRowScalingSums = 5.96;
constexpr double kStallShared = 52.5;  // over the warpgroups on the SM
constexpr double kStall = 91.1;        // what a warpgroup adds by itself

constexpr double kCrowding = 0.333;  // the chance that an SM's next CTA is one of the larger too

// Memory.
constexpr double kHeldStages = 1.38;  // that are being read, and so not in flight
constexpr double kLateChunk = 186;    // the odd one, which a deeper pipeline hides
constexpr double kPerL2Kilobyte = 0.0853;
constexpr double kPerDramKilobyte = 0.229;
constexpr int kWarpgroupsForDram =
    3;  // on each SM. With fewer, too few bytes are in flight to keep memory busy.

// Around the main loop.
constexpr double kLaunch = 875;
constexpr double kPerCta = 570;
constexpr double kPerWarpgroup = 11.8;
constexpr double kPerFirstKilobyte = 7.02;  // of the first loads, which delay each other
constexpr double kPerEarlyStage = 223;      // of weights that are loaded before the activations' terms
constexpr double kCluster = 174;
constexpr double kPerClusterCta = 33.7;
constexpr double kStore = 7.24;       // a block's row
constexpr double kReduce = 6.62;      // the same, for each segment
constexpr double kSend = 8.33;        // and more in a cluster
constexpr double kHeads = 751;        // `fused_qkv`'s epilogue
constexpr double kRingBarrier = 400;  // before sums go into the ring
constexpr double kExposed = 0.751;    // the share of all this that another CTA on the SM does not hide

// Splitting a chunk's activations into terms, in a producer.
constexpr double kTerms = 203;
constexpr double kTermsPerRow = 100;

double decode_time(FormatTraits format) {
  if (format.scales_sums()) return kDecodeScalingSums;
  if (format.weight_terms > 1) return kDecodeTwoTerms;
  return format.is_verbatim() ? kDecodeVerbatim : kDecode;
}

// Roughly what ptxas gives a thread.
int registers(const Problem& problem, const Plan& plan) {
  if (plan.tile_m <= 16 && !problem.head_dim) return 64 + plan.tile_m;
  return plan.tile_m <= 80 ? 96 : 128;
}

int most_resident(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  const int by_memory = gpu.shared_bytes / shared_bytes(problem, plan);
  const int by_registers = 65536 / registers(problem, plan) / threads(plan);
  return std::max(std::min(by_memory, by_registers), 1);
}

// With so many CTAs resident on each SM.
int clusters_in_wave(const Plan& plan, const Gpu& gpu, int resident) {
  if (plan.cluster() <= 2) return std::max(1, gpu.sms / plan.cluster() * resident);
  int clusters = 0;  // a larger cluster stays within one GPC, and these are the GPCs of a Hopper's 132 SMs
  for (int gpc_sms : {18, 18, 16, 16, 16, 16, 16, 8}) clusters += gpc_sms * resident / plan.cluster();
  return std::max(1, clusters * gpu.sms / 132);
}

}  // namespace

int64_t ctas_per_sm(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  const int64_t clusters = count_tiles(problem, plan), fit = most_resident(problem, plan, gpu);
  const int64_t full_wave = clusters_in_wave(plan, gpu, fit), full_waves = (clusters - 1) / full_wave;
  int in_last_wave = 1;
  while (clusters_in_wave(plan, gpu, in_last_wave) < clusters - full_waves * full_wave) ++in_last_wave;
  return full_waves * fit + in_last_wave;
}

double warpgroup_nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  // The busiest SM's work. Where some CTAs are a block short, its CTAs have more blocks than the mean.
  const FormatTraits format = problem.format;
  const int64_t ctas = ctas_per_sm(problem, plan, gpu);
  const int64_t resident = std::min<int64_t>(most_resident(problem, plan, gpu), ctas);
  const double waves = ceil_div(ctas, resident), chunks = problem.longest_segment(plan.segments);
  const double mean_blocks = double(problem.blocks()) / (plan.clusters_n * plan.cluster_n);
  const double blocks =
      mean_blocks + (plan.consumers_n - mean_blocks) * std::min(1.0, (1 + (resident - 1) * kCrowding) / ctas);
  const double rows = rows_per_tile(problem, plan);

  // The main loop, under each of its limits.
  const double per_row = format.scales_sums() ? kPerRowScalingSums : kPerRow;
  const double step = chunk_time(decode_time(format), plan.tile_m * per_row * format.weight_terms);
  const double block_kilobytes = kTilesPerBlock * format.tile_bytes / 1e3;
  const double row_kilobytes = rows * kChunkRowBytes / 1e3;
  const double l2_kilobytes = double(count_tiles(problem, plan)) * problem.chunks() *
                              (plan.cluster_n * blocks * block_kilobytes + plan.cluster_n * row_kilobytes);
  const double by_sm = ctas * chunks * plan.consumers_k * blocks *
                       (step + kStallShared / (resident * plan.consumers_k * blocks));
  const double by_warpgroup = waves * chunks * (step + kStall);
  const double by_terms =
      plan.makes_terms * waves * chunks * (kTerms + problem.m * kTermsPerRow) / warpgroup::producers(plan);
  const double by_dram = block_kilobytes * problem.blocks() * problem.chunks() * kPerDramKilobyte;
  const double main_loop = slowest({by_sm, by_warpgroup, l2_kilobytes * kPerL2Kilobyte, by_terms, by_dram});
  // CTAs of one warpgroup can leave a thin second wave. The first cannot make up for it, if memory held it
  // back.
  const bool ends_thin = plan.consumers_n * plan.consumers_k == 1 && waves == 2 &&
                         ctas - resident < kWarpgroupsForDram && by_dram > by_sm;
  const double thin_wave = ends_thin ? chunks * kStall : 0;
  const double held_stages = warpgroup::releases_eagerly(format, plan.tile_m) ? 0 : kHeldStages;
  const double late_chunks = chunks * waves * kLateChunk / (plan.stages - held_stages);

  // A CTA's start and end. A weight of one block, such as an adapter's first, keeps too few SMs busy for
  // their first loads to delay each other.
  const double first_kilobytes =
      problem.blocks() == 1 ? 0 : resident * plan.stages * plan.consumers_k * blocks * block_kilobytes;
  const bool clustered = plan.cluster() > 1;
  const double finish_row = plan.segments == 1 ? kStore : plan.consumers_k * (kReduce + clustered * kSend);
  const double ends = kPerCta + plan.consumers_k * blocks * kPerWarpgroup +
                      first_kilobytes * kPerFirstKilobyte + problem.two_terms * plan.stages * kPerEarlyStage +
                      clustered * (kCluster + plan.cluster() * kPerClusterCta) + rows * blocks * finish_row +
                      (problem.head_dim > 0) * kHeads + plan.sums_in_ring * kRingBarrier;
  const double exposed_ends = resident == 1 ? ctas : 1 + (ctas - 1) * kExposed / resident;

  const double terms_launch = problem.two_terms && !plan.makes_terms ? kTermsLaunch : 0;
  return kLaunch + late_chunks + terms_launch + main_loop + thin_wave + ends * exposed_ends;
}

}  // namespace jax_nvfp4
