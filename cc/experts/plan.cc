#include "experts/plan.h"

#include <cmath>

namespace jax_nvfp4::experts {
namespace {

constexpr int kReservedBytes = 1024;  // of an SM's shared memory, for each CTA

// The rows of an expert, if tokens choose evenly.
double mean_rows(const Problem& problem) { return double(problem.slots) * problem.terms / problem.experts; }

// The first width that holds most experts' rows. Wider ones would leave room for fewer stages.
int choose_tile_rows(const Problem& problem, Widths widths) {
  const double mean = mean_rows(problem), all = ceil_div(problem.slots, problem.top_k) * problem.terms;
  const double wanted = std::min(all, 1.5 * mean + 3 * std::sqrt(mean));
  int width = widths.least;
  while (width < widths.most && 8 * width < wanted) width = widths.after(width);
  return 8 * width;
}

// Small CTAs have enough in flight between them, and deeper rings only take L1 from their rows.
constexpr int most_stages(Size size) { return size == Size::kLarge ? 8 : 4; }

// Fills in the sizes that follow from `size`, `tile_rows` and `strips`.
void divide_shared_memory(Layout& layout, const Problem& problem, const Gpu& gpu, int ctas_per_sm) {
  const int rows = problem.slots * problem.terms;
  layout.most_tiles = std::min(problem.slots, problem.experts + rows / layout.tile_rows);
  const bool wgmma = uses_wgmma(layout.size, gpu.wgmma);
  layout.weights_offset = layout.tile_rows * (wgmma ? kChunkRowBytes : kPaddedRowBytes);
  layout.barriers_offset = layout.weights_offset + layout.strips * kTilesPerBlock * problem.format.tile_bytes;
  layout.stage_bytes = round_up(layout.barriers_offset + 2 * 8, wgmma ? kSwizzleBytes : 128);

  int workspace_bytes = 0, group_bytes = 0;
  if (layout.groups_in_kernel) {
    workspace_bytes = round_up(4 * (grouper_words(problem.experts) + problem.slots), sizeof(RowTile));
    group_bytes = sizeof(RowTile) * layout.most_tiles + 4 * (problem.slots + 1);
  }
  const int available = (gpu.shared_bytes + kReservedBytes) / ctas_per_sm - kReservedBytes;
  layout.stages =
      std::min((available - workspace_bytes - group_bytes) / layout.stage_bytes, most_stages(layout.size));
  layout.ring_bytes = layout.stages * layout.stage_bytes;
  layout.groups_offset = layout.ring_bytes + workspace_bytes;
  layout.shared_bytes = layout.groups_offset + group_bytes;
  const int64_t most_items =
      int64_t{layout.most_tiles} * ceil_div(ceil_div(problem.n, kBlockN), layout.strips);
  layout.ctas = std::min<int64_t>(most_items, ctas_per_sm * gpu.sms);
}

}  // namespace

Layout choose_layout(const Problem& problem, const Gpu& gpu) {
  constexpr int kMostRowsForSmall = 20, kEnoughStages = 3;
  const Size size = mean_rows(problem) > kMostRowsForSmall ? Size::kLarge : Size::kSmall;
  Layout layout = {
      .size = size,
      .tile_rows = choose_tile_rows(problem, widths(size, gpu.wgmma, problem.format)),
      .strips = std::min(consumers(size), ceil_div(problem.n, kBlockN)),
      .chunks = ceil_div(problem.k, kChunkK),
      .groups_in_kernel = problem.slots <= kMostSlotsInKernel && problem.experts <= kMostExpertsInKernel,
      .is_combined = problem.combined_slots > 0};

  // Where shared memory is short: fewer CTAs to an SM, and then fewer strips to a CTA.
  for (int ctas_per_sm = most_ctas_per_sm(size, problem.format);;) {
    divide_shared_memory(layout, problem, gpu, ctas_per_sm);
    if (layout.stages >= (ctas_per_sm > 1 ? kEnoughStages : 2)) return layout;
    if (ctas_per_sm == 1 && layout.strips == 1) throw std::invalid_argument("too little shared memory");
    --(ctas_per_sm > 1 ? ctas_per_sm : layout.strips);
  }
}

std::optional<LaunchShape> plan_slots(const Problem& problem, const Gpu& gpu) {
  constexpr int kMostGridY = 65535, kUncombinedWarps = 4;
  const int tiles = ceil_div(problem.n, kTileN);
  if (problem.slots > problem.top_k || tiles > kMostGridY) return {};  // from two tokens on, grouping pays

  const int warps = problem.combined_slots ? problem.combined_slots : kUncombinedWarps;
  const int bytes = warps * slot_stages(problem.format) * slot_stage_bytes(problem.format, problem.terms);
  if (warps > kMostSlotWarps || bytes > gpu.shared_bytes) return {};
  return LaunchShape{.grid = problem.combined_slots ? dim3(problem.slots / warps, tiles)
                                                    : dim3(problem.slots, ceil_div(tiles, warps)),
                     .block = dim3(32, warps),
                     .shared_bytes = bytes};
}

TileScheduler make_scheduler(const Problem& problem, const Layout& layout) {
  const int blocks = ceil_div(problem.n, kBlockN), tiles_n = ceil_div(blocks, layout.strips);
  return {
      .rows_per_tile = layout.tile_rows, .strips = Partition::into(tiles_n, blocks), .clusters_n = tiles_n};
}

}  // namespace jax_nvfp4::experts
