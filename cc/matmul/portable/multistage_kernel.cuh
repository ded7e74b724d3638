// The `mma.sync` kernel whose warps share their activations: the portable path's, for all but the smallest
// calls.
//
// A *pipeline* is a ring of stages, and the warps that fill it by `cp.async` and multiply from it. A stage is
// one chunk: each strip's weight tiles, and then the tile's rows of activations, padded. The CTA's warps meet
// once for each chunk. Above 64 rows, two warps share each strip and take half of the rows each.
//
// A CTA has one pipeline, which takes the segments of K one after another and keeps a running total; or,
// where that would leave SMs idle, a pipeline for each segment, and they add up their sums at the end.
#pragma once

#include "device/pdl.cuh"
#include "matmul/portable/main_loop.cuh"
#include "matmul/portable/multistage_plan.h"
#include "matmul/store.cuh"
#include "matmul/weights.cuh"

namespace jax_nvfp4::multistage {

// A warp's share of its pipeline's copies. Each kind goes through the chunks in order. All that does not
// change from chunk to chunk is worked out once and pinned, since a chunk of few rows is only about 200
// instructions.
template <int TileBytes, Tiling Shape>
class Loader {
 public:
  __device__ __forceinline__ Loader(const MatmulParams& p, const Layout& layout, RowTile rows, int warp,
                                    int strip, int first_chunk)
      : layout_(layout) {
    // The warps of a strip deal out its bytes. A strip past the last repeats it, and is not stored.
    const uint32_t lane = threadIdx.x, tile = min(strip, layout.last_strip) * Shape.warp_tiles;
    in_strip_ = warp % Shape.warps_m() * 512 + 16 * lane;
    weights_ = block_address<kBlockBytes>(p, NoHeads{}, rows.weight, tile / kTilesPerBlock, layout.chunks) +
               uint64_t{uint32_t(first_chunk)} * kBlockBytes +
               (tile % kTilesPerBlock * TileBytes + in_strip_);
    weights_offset_ = warp / Shape.warps_m() * kStripBytes + in_strip_;

    // Half a warp copies a row, and in each *turn* the pipeline's half warps take adjacent rows.
    const int row = 2 * warp + lane / 16, input = first_chunk * kChunkK + lane % 16 * 8;
    turns_ = layout.rows_per_turn.quotient(rows.end - rows.first - row + layout.rows_per_turn.value - 1);
    inputs_left_ = p.k - input;
    x_ = static_cast<const uint16_t*>(p.x.data) + int64_t{rows.first + row} * p.k + input;
    rows_offset_ = layout.weight_bytes + row * kPaddedRowBytes + lane % 16 * 16;
    ptx::pin(weights_offset_);
    ptx::pin(rows_offset_);
    ptx::pin(turns_);
  }

  __device__ __forceinline__ void copy_weights(uint32_t stage) {
    constexpr int kStride = 512 * Shape.warps_m();
#pragma unroll
    for (int at = 0; at < kStripBytes; at += kStride) {
      const bool inside = at + kStride <= kStripBytes || in_strip_ < kStripBytes - at;
      ptx::cp_async(inside, stage + weights_offset_ + at, weights_ + at);
    }
    weights_ += kBlockBytes;
  }

  __device__ __forceinline__ void copy_rows(uint32_t stage) {
    const int bytes = inputs_left_ > 0 ? 16 : 0;  // the tail must be zeros: NaN times a weight of zero is NaN
    const uint16_t* from = x_;
    uint32_t to = stage + rows_offset_;
#pragma unroll
    for (int turn = 0; turn < Shape.most_turns(); ++turn) {
      const bool is_power_of_two = turn > 0 && (turn & (turn - 1)) == 0;  // which is often enough to branch
      if (is_power_of_two && turn >= layout_.turns) break;
      ptx::cp_async(turn < turns_, to, from, bytes);
      from += layout_.inputs_per_turn;
      to += layout_.rows_per_turn.value * kPaddedRowBytes;
    }
    x_ += kChunkK;
    inputs_left_ -= kChunkK;
  }

 private:
  static constexpr int kBlockBytes = kTilesPerBlock * TileBytes, kStripBytes = Shape.warp_tiles * TileBytes;

  const Layout& layout_;
  const uint8_t* weights_;
  const uint16_t* x_;
  uint32_t in_strip_, weights_offset_, rows_offset_;
  int turns_;  // in which this lane's row exists
  int inputs_left_;
};

// The running total over a pipeline's segments. It is used only where a segment ends, so it lives in local
// memory and leaves the registers to the sums.
template <int Tiles, int Fragments>
class RunningTotal {
 public:
  __device__ __forceinline__ void save(const FragC (&sums)[Tiles][Fragments]) {
#pragma unroll
    for (int i = 0; i < Tiles * Fragments; ++i) at(i) = sums[i / Fragments][i % Fragments];
  }
  __device__ __forceinline__ void add_to(FragC (&sums)[Tiles][Fragments]) {
#pragma unroll
    for (int i = 0; i < Tiles * Fragments; ++i) {
      FragC& own = sums[i / Fragments][i % Fragments];
      own = add(at(i), own);
    }
  }

 private:
  // This adds zero, but the compiler does not know it, and registers cannot be indexed.
  __device__ FragC& at(int i) { return fragments_[i + threadIdx.x / 32]; }

  FragC fragments_[Tiles * Fragments];
};

// Launched with a block of (32, a pipeline's warps, pipelines), and a CTA per tile.
template <class Format, int TileM, int WarpTiles>
__global__ void __launch_bounds__(32 * (Tiling{TileM, WarpTiles}.most_warps(kTraitsOf<Format>)), 1)
    kernel(Pdl pdl, const __grid_constant__ MatmulParams p, const __grid_constant__ TileScheduler scheduler,
           const __grid_constant__ Layout layout) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr Tiling kShape = {.tile_m = TileM, .warp_tiles = WarpTiles};
  constexpr int kTiles = kShape.warp_tiles, kFragments = kShape.fragments(),
                kTileBytes = Format::Tile::kBytes;
  static_assert(kTilesPerBlock % kTiles == 0, "a warp's tiles must be adjacent in memory");
  static_assert(kMaxStages - 2 <= kMostPendingCopies);
  extern __shared__ __align__(16) uint8_t shared[];

  // This warp's work.
  const OutputTile tile = scheduler.tile_in_order(blockIdx.x);
  if (scheduler.listed) [[unlikely]] {
    wait_for_previous_kernel();
    if (scheduler.skips(tile)) return;
  }
  const uint32_t lane = threadIdx.x, warp = threadIdx.y, pipeline = ptx::uniform(threadIdx.z);
  const int strip = tile.first_strip + warp / kShape.warps_m();
  const int first_row = warp % kShape.warps_m() * 8 * kFragments;  // in the tile
  const int first_chunk = layout.segment_chunks.first(pipeline);
  const int chunks = layout.segment_chunks.first(pipeline + layout.segments_per_pipeline) - first_chunk;
  const uint32_t ring = ptx::shared_address(shared) + pipeline * layout.pipeline_bytes;
  const uint32_t ring_end = ring + layout.stages * layout.stage_bytes;

  // Fill all stages but one. Weights need not wait for the kernel that writes the activations.
  const RowTile first_rows = scheduler.rows(tile.row_tile);
  Loader<kTileBytes, kShape> loader(p, layout, first_rows, warp, strip, first_chunk);
  const int prefetched = min(pdl.starts_early ? layout.stages - 1 : 1, chunks);
#pragma unroll 1
  for (int chunk = 0; chunk < prefetched; ++chunk) loader.copy_weights(ring + chunk * layout.stage_bytes);
  trigger_next_kernel(pdl);
  if (pdl.starts_early) wait_for_previous_kernel();
#pragma unroll 1
  for (int chunk = 0; chunk < layout.stages - 1; ++chunk) {
    const uint32_t stage = ring + chunk * layout.stage_bytes;
    if (chunk >= prefetched && chunk < chunks) loader.copy_weights(stage);
    if (chunk < chunks) loader.copy_rows(stage);
    ptx::cp_async_commit();
  }
  const int output = strip * kTiles * kTileN + lane_output();
  const uint32_t prefetched_epilogue = prefetch_epilogue(p, NoHeads{}, first_rows.weight, output);

  // The main loop. Once the warps have met, a chunk is there and the stage before it is free. Rows that do
  // not exist keep stale bytes, which reach no other row's sums.
  uint32_t own_weights = warp / kShape.warps_m() * kTiles * kTileBytes;
  uint32_t own_row = layout.weight_bytes + (first_row + lane % 8) * kPaddedRowBytes + lane / 8 * 16;
  ptx::pin(own_weights);
  ptx::pin(own_row);
  uint32_t stage = ring, free_stage = ring_end - layout.stage_bytes;
  int chunks_left = chunks;
  FragC sums[kTiles][kFragments];
  RunningTotal<kTiles, kFragments> total;
#pragma unroll 1
  for (int segment = 0;;) {
#pragma unroll
    for (int i = 0; i < kTiles * kFragments; ++i) sums[i / kFragments][i % kFragments] = {};
    // Pipelines side by side all meet as often as the first, whose segment is the longest.
    int meetings = layout.segment_chunks.size(segment);
#pragma unroll 1
    do {
      wait_for_copies(layout.stages - 2);
      __syncthreads();
      if (chunks_left == 0) continue;
      const auto refill = [&] {
        if (chunks_left >= layout.stages) {
          loader.copy_weights(free_stage);
          loader.copy_rows(free_stage);
        }
        ptx::cp_async_commit();
      };
#ifdef EARLY
      refill();
      multiply_chunk<Format>(
          sums, stage + own_weights, [&](int f) { return stage + own_row + 8 * f * kPaddedRowBytes; }, [] {});
#else
      multiply_chunk<Format>(
          sums, stage + own_weights, [&](int f) { return stage + own_row + 8 * f * kPaddedRowBytes; },
          refill);
#endif
      --chunks_left;
      free_stage = stage;
      stage += layout.stage_bytes;
      if (stage == ring_end) stage = ring;
    } while (--meetings > 0);
    if (segment > 0) total.add_to(sums);
    if (++segment == layout.segments_per_pipeline) break;
    total.save(sums);
  }
  ptx::keep_alive(prefetched_epilogue);

  RowTile rows = scheduler.rows(tile.row_tile);
  rows.first += first_row;
  const int pipelines = blockDim.z;
  if (pipelines == 1) {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const int own = output + t * kTileN;
      store_fragments(p, Epilogue::load(p, Format::kRescale, rows.weight, own), own, rows, sums[t]);
    }
  } else {
    // The split-K reduction. The sums take the stages' place, and the pipelines deal out the fragments.
    const uint32_t own_sums = warp * kTiles * kFragments * kFragmentBytes + 16 * lane;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTiles * kFragments; ++i) {
      ptx::shared_as<FragC>(ring + own_sums + i * kFragmentBytes) = sums[i / kFragments][i % kFragments];
    }
    __syncthreads();
#pragma unroll 1
    for (int i = pipeline; i < kTiles * kFragments; i += pipelines) {
      const int own = output + i / kFragments * kTileN;
      const Epilogue epilogue = Epilogue::load(p, Format::kRescale, rows.weight, own);
      const Destination<1> destination(p, own, rows.first + i % kFragments * 8 + lane_row(), rows.end);
      const uint32_t first = ptx::shared_address(shared) + own_sums + i * kFragmentBytes;
      const FragC fragment[] = {add_segments(first, layout.pipeline_bytes, pipelines)};
      destination.store(p, epilogue, fragment);
    }
  }
  flush_writes(pdl);
#else
  __trap();  // the `wgmma` kernels take its place, so this build spares itself the time to compile it
#endif
}

}  // namespace jax_nvfp4::multistage
