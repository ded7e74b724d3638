// The expert kernels' sizes and plans: what the host and the kernels agree on. Pure host code.
#pragma once

#include "device/queue.h"
#include "matmul/plan.h"

namespace jax_nvfp4::experts {

// What a kernel is compiled for. A consumer is four warps, which take one block of outputs.
enum class Size : int {
  kSmall,  // for few rows an expert: CTAs of one consumer, several to an SM, which stream weights
           // independently
  kLarge,  // for many: one CTA to an SM, whose consumers share the activations
};

constexpr int consumers(Size size) { return size == Size::kSmall ? 1 : 3; }
constexpr int producer_warps(Size size) { return size == Size::kSmall ? 1 : 4; }
constexpr int warps(Size size) { return 4 * consumers(size) + producer_warps(size); }

// Few rows take `mma.sync` even on Hopper. A warp that is alone on its scheduler gets through a chunk sooner
// that way, which shortens a small call and the tail of any other.
constexpr bool uses_wgmma(Size size, bool has_wgmma) { return has_wgmma && size == Size::kLarge; }

// What the register file allows.
constexpr int most_ctas_per_sm(Size size, FormatTraits format) {
  if (size == Size::kLarge) return 1;
  return format.scales_sums() ? 3 : 4;
}

// Only the device knows how many rows a tile has. So a kernel has a main loop for each of several *widths*,
// in fragments of eight rows, and takes the first that is enough. Each costs build time in every format.
struct Widths {
  int least, step, most;  // a step of zero doubles

  constexpr int after(int width) const { return step ? width + step : 2 * width; }
};

constexpr Widths widths(Size size, bool wgmma, FormatTraits format) {
  if (size == Size::kSmall) return {.least = 1, .step = 0, .most = format.scales_sums() ? 2 : 4};
  if (format.scales_sums()) {  // their partial sums need registers too
    const bool one_set = format.scale_steps == kSteps && format.weight_terms == 1;
    return {.least = 4, .step = 4, .most = one_set ? 8 : 4};
  }
  if (!wgmma) return {.least = 4, .step = 4, .most = 8};
  if (format.is_unquantized()) return {.least = 4, .step = 4, .most = 12};  // the weights fill the stages
  return {.least = 4, .step = format.code_bits == 4 ? 2 : 4, .most = 20};
}

// Up to these, every CTA groups the slots for itself, which is quicker than a launch.
constexpr int kMostSlotsInKernel = 512, kMostExpertsInKernel = 1024;

// The slots, grouped by expert. In global memory, or in each CTA's shared memory.
struct Groups {
  RowTile* tiles;  // whose rows count through `slots`, twice over if activations are two terms
  int* slots;      // the routed ones, by expert
  int* tile_count;
};

// The words of shared memory that `Grouper` needs.
constexpr int grouper_words(int experts) { return 2 * 32 + experts; }

struct Problem {
  int slots, experts, top_k, n, k;
  FormatTraits format;
  int terms;           // of the activations
  int combined_slots;  // whose results are added up: zero without gates or a residual
};

// A plan, as the kernel reads it. Shared memory has:
//
//   stages | if the kernel groups the slots: its workspace | the ids | the groups
struct Layout {
  Size size;
  int ctas;
  int tile_rows;  // one of the widths
  int strips;     // of a tile: at most the consumers
  int stages;
  int chunks;                                        // of K
  int most_tiles;                                    // whatever the routing
  int weights_offset, barriers_offset, stage_bytes;  // of a stage
  int ring_bytes, groups_offset, shared_bytes;
  bool groups_in_kernel;
  bool is_combined;  // whether `combine_slots` follows, and sees to the slots that are not routed
};

Layout choose_layout(const Problem& problem, const Gpu& gpu);

// The kernel fills in the row tiles.
TileScheduler make_scheduler(const Problem& problem, const Layout& layout);

// The slot kernel (`slot_kernel.cuh`).

constexpr int kMostSlotWarps = 16;

// A warp keeps about 4 KB of weights in flight. Deeper rings leave room for fewer warps, and are slower.
constexpr int slot_stages(FormatTraits format) { return std::clamp(4608 / format.tile_bytes, 2, 16); }
constexpr int slot_stage_bytes(FormatTraits format, int terms) {
  return format.tile_bytes + terms * kPaddedRowBytes;
}

// Its launch; or none, where the grouped GEMM is better.
std::optional<LaunchShape> plan_slots(const Problem& problem, const Gpu& gpu);

}  // namespace jax_nvfp4::experts
