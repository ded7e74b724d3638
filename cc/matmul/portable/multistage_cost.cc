// Fitted to a build for `90` on an H100, with all of its shared memory and with 99 KB. Other GPUs enter by
// their SMs and their shared memory alone.
#include "matmul/cost.h"
#include "matmul/portable/multistage_plan.h"

namespace jax_nvfp4 {
namespace {

// For a warp's chunk, on a warp scheduler that has enough warps to stay busy.
constexpr double kPerChunk = 18.5;
constexpr double kDecode = 80.2;         // a weight tile of 4-bit codes
constexpr double kDecodeVerbatim = 217;  // which is only read, but is large
constexpr double kScaleSums = 11.6;      // a fragment of partial sums
constexpr double kPerCopy = 0.414;
constexpr double kPerFragment = 8.06;  // of activations
constexpr double kPerMma = 28.8;       // the eight of one fragment of sums

// What an SM loses when a CTA's warps meet and no other CTA fills in: a time, and a share of the chunk's.
constexpr double kMeeting = 88.2;
constexpr double kMeetingShare = 0.0163;

// The same chunk's own time, however idle its SM is: a factor, and a time.
constexpr double kAlone = 1.09;
constexpr double kStall = 9.87;

// Memory.
constexpr double kLatency = 910;
constexpr double kLateChunk = 122;         // the odd one, which a deeper pipeline hides
constexpr double kPerSmKilobyte = 14.5;    // into one SM
constexpr double kPerL2Kilobyte = 0.0981;  // with 132 SMs
constexpr double kPerDramKilobyte = 0.131;

// Around the main loop.
constexpr double kLaunch = 665;
constexpr double kPerCta = 428;
constexpr double kCluster = 333;
constexpr double kPerFirstKilobyte = 6.29;  // of the first loads, which delay each other
constexpr double kStore = 120;              // a fragment
constexpr double kReduce = 453;             // the same, from several pipelines
constexpr double kSegment = 39.1;           // the same, to and from the running total
constexpr double kExposed = 0.948;          // the share of all this that another CTA on the SM does not hide

constexpr int kSchedulers = 4;  // of an SM

double decode_time(FormatTraits format) {
  return format.is_verbatim() ? kDecodeVerbatim : kDecode * std::sqrt(format.code_bits / 4.0);
}

// How many warps' registers a scheduler has, by roughly what ptxas gives a thread.
int warps_per_scheduler(int accumulators) {
  constexpr std::pair<int, int> kWarpsUpTo[] = {{1, 8}, {2, 6}, {4, 5}, {8, 4}, {16, 3}};
  for (const auto& [most_accumulators, warps] : kWarpsUpTo) {
    if (accumulators <= most_accumulators) return warps;
  }
  return 2;
}

}  // namespace

double multistage_nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  // The busiest SM's CTAs, and the warps that its busiest scheduler gets over all of them.
  constexpr int kReservedBytes = 1024;  // of shared memory, for each CTA
  const FormatTraits format = problem.format;
  const multistage::Tiling tiling = multistage::tiling_of(plan);
  const int warps = threads(plan) / 32, sums = tiling.warp_tiles * tiling.fragments();
  const int by_memory = (gpu.shared_bytes + kReservedBytes) / (shared_bytes(problem, plan) + kReservedBytes);
  const int by_registers = kSchedulers * warps_per_scheduler(tiling.accumulators(format)) / warps;
  const int usable_sms = plan.cluster_k > 2 ? gpu.sms * 10 / 11 : gpu.sms;  // a cluster must fit into one GPC
  const int64_t all_ctas = count_tiles(problem, plan) * plan.cluster_k;
  const int64_t ctas = ceil_div(all_ctas, std::max(usable_sms, 1));
  const int resident = std::clamp<int64_t>(std::min(by_memory, by_registers), 1, ctas);
  const int64_t waves = ceil_div(ctas, resident), in_last_wave = ctas - (waves - 1) * resident;
  const double scheduler_warps =
      (waves - 1) * ceil_div(resident * warps, kSchedulers) + ceil_div(in_last_wave * warps, kSchedulers);

  // One warp's chunk.
  const double strip_bytes = tiling.warp_tiles * format.tile_bytes;
  const double copies = multistage::make_layout(problem, plan).turns + strip_bytes / 512 / tiling.warps_m();
  const double instructions = kPerChunk + tiling.warp_tiles * decode_time(format) + copies * kPerCopy +
                              format.scales_sums() * sums * format.weight_terms * kScaleSums +
                              tiling.fragments() * kPerFragment;
  const double step = chunk_time(instructions, sums * format.weight_terms * kPerMma);

  // The main loop, under each of its limits.
  const double chunks =
      plan.consumers_k * plan.cluster_k > 1 ? problem.longest_segment(plan.segments) : problem.chunks();
  const double mean_rows = double(problem.m) / count_row_tiles(problem, plan);
  const double stage_kilobytes = (plan.consumers_n * strip_bytes + mean_rows * kChunkRowBytes) / 1e3;
  const double cta_kilobytes = problem.chunks() * stage_kilobytes / plan.cluster_k,
               in_flight = plan.stages - 1;
  const double weight_kilobytes = double(problem.n) / kTileN * problem.chunks() * format.tile_bytes / 1e3;
  const double main_loop = slowest({
      chunks * (scheduler_warps * step + waves * (kMeeting + kMeetingShare * step) / (resident * resident)),
      waves * chunks * (step * kAlone + kStall),
      waves * chunks * kLatency / in_flight,
      ctas * cta_kilobytes * kPerSmKilobyte,
      all_ctas * cta_kilobytes * kPerL2Kilobyte * 132 / gpu.sms,
      weight_kilobytes * kPerDramKilobyte,
  });

  // A CTA's start and end.
  const int side_by_side = plan.consumers_k * plan.cluster_k;
  const int totals_saved = tiling.total_in_registers ? 0 : plan.segments - 1;
  const double finish = side_by_side > 1 ? kReduce / side_by_side : kStore + totals_saved * kSegment;
  const double ends = kPerCta + (plan.cluster_k > 1) * kCluster +
                      sums * finish * ceil_div(warps, kSchedulers) +
                      resident * plan.consumers_k * in_flight * stage_kilobytes * kPerFirstKilobyte;
  const double exposed_ends = resident == 1 ? ctas : 1 + (ctas - 1) * kExposed / resident;
  return kLaunch + main_loop + waves * chunks * kLateChunk / in_flight + ends * exposed_ends;
}

}  // namespace jax_nvfp4
