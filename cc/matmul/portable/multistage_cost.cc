// Fitted to a build for `90` on an H100, with all of its shared memory and with 99 KB. Other GPUs enter by
// their SMs and their shared memory alone.
#include "matmul/cost.h"
#include "matmul/portable/multistage_plan.h"

namespace jax_nvfp4 {
namespace {

// For a warp's chunk, on a warp scheduler that has enough warps to stay busy.
constexpr double kPerChunk = 25.3;
constexpr double kDecode = 53;  // a weight tile of 4-bit codes
constexpr double kDecodeVerbatim = 11.9;
constexpr double kScaleSums = 10.8;  // a fragment of partial sums
constexpr double kPerCopy = 1.51;
constexpr double kPerFragment = 32.7;  // of activations
constexpr double kPerMma = 12.1;       // the eight of one fragment of sums

// The same chunk's own time, however idle its SM is: a factor, and what the meeting adds.
constexpr double kAlone = 1.34;
constexpr double kStall = 236;

// Memory.
constexpr double kLatency = 1470;
constexpr double kLateChunk = 79.3;       // the odd one, which a deeper pipeline hides
constexpr double kPerSmKilobyte = 20.3;   // into one SM
constexpr double kPerL2Kilobyte = 0.102;  // with 132 SMs
constexpr double kPerDramKilobyte = 0.161;

// Around the main loop.
constexpr double kLaunch = 890;
constexpr double kPerCta = 544;
constexpr double kPerFirstKilobyte = 7.56;  // of the first loads, which delay each other
constexpr double kStore = 16.2;             // a fragment
constexpr double kReduce = 1340;            // the same, from several pipelines
constexpr double kSegment = 15.3;           // the same, to and from the running total
constexpr double kExposed = 0.141;          // the share of all this that another CTA on the SM does not hide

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
  const int accumulators = sums * (format.scales_sums() ? 1 + format.weight_terms : 1);
  const int by_memory = (gpu.shared_bytes + kReservedBytes) / (shared_bytes(problem, plan) + kReservedBytes);
  const int by_registers = kSchedulers * warps_per_scheduler(accumulators) / warps;
  const int64_t tiles = count_tiles(problem, plan) * plan.cluster_k, ctas = ceil_div(tiles, gpu.sms);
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
  const double chunks = plan.consumers_k * plan.cluster_k > 1 ? problem.longest_segment(plan.segments) : problem.chunks();
  const double mean_rows = double(problem.m) / count_row_tiles(problem, plan);
  const double stage_kilobytes = (plan.consumers_n * strip_bytes + mean_rows * kChunkRowBytes) / 1e3;
  const double cta_kilobytes = problem.chunks() * stage_kilobytes / plan.cluster_k, in_flight = plan.stages - 1;
  const double weight_kilobytes = double(problem.n) / kTileN * problem.chunks() * format.tile_bytes / 1e3;
  const double main_loop = slowest({
      chunks * scheduler_warps * step,
      waves * chunks * (step * kAlone + kStall),
      waves * chunks * kLatency / in_flight,
      ctas * cta_kilobytes * kPerSmKilobyte,
      tiles * cta_kilobytes * kPerL2Kilobyte * 132 / gpu.sms,
      weight_kilobytes * kPerDramKilobyte,
  });

  // A CTA's start and end.
  const double finish =
      plan.consumers_k > 1 ? kReduce / plan.consumers_k : kStore + (plan.segments - 1) * kSegment;
  const double ends = kPerCta + sums * finish * ceil_div(warps, kSchedulers) +
                      resident * plan.consumers_k * in_flight * stage_kilobytes * kPerFirstKilobyte;
  const double exposed_ends = resident == 1 ? ctas : 1 + (ctas - 1) * kExposed / resident;
  return kLaunch + main_loop + waves * chunks * kLateChunk / in_flight + ends * exposed_ends;
}

}  // namespace jax_nvfp4
