// The `mma.sync` kernel whose warps share their activations: the portable path's, for all but the shortest
// calls.
//
// A *pipeline* is a ring of stages, and the warps that fill it by `cp.async` and multiply from it. A stage is
// one chunk: each strip's weight tiles, and then the tile's rows of activations, padded. The CTA's warps meet
// once for each chunk. Above 64 rows, two warps share each strip and take half of the rows each.
//
// Usually a CTA has one pipeline, which takes the segments of K one after another and keeps a running total.
// Where that would leave SMs idle, each segment has a pipeline of its own, and they add up their sums at the
// end. Those are in one CTA; or from sm_90 on they may be the CTAs of a cluster, which can then be wider, and
// so load the activations less often.
#pragma once

#include "device/pdl.cuh"
#include "device/ptx_hopper.cuh"
#include "matmul/portable/main_loop.cuh"
#include "matmul/portable/multistage_plan.h"
#include "matmul/running_total.cuh"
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

  // A chunk's weights, or one of `Parts` parts of them.
  template <int Parts = 1>
  __device__ __forceinline__ void copy_weights(bool wanted, uint32_t stage, int part = 0) {
    constexpr int kStride = 512 * Shape.warps_m();
#pragma unroll
    for (int at = part * kStride; at < kStripBytes; at += Parts * kStride) {
      const bool inside = at + kStride <= kStripBytes || in_strip_ < kStripBytes - at;
      ptx::cp_async(wanted && inside, stage + weights_offset_ + at, weights_ + at);
    }
    if (part == Parts - 1) weights_ += kBlockBytes;
  }

  // A chunk's rows take `copy_extra_turns` first, which only a pipeline of few warps has, and then this. It
  // has no branch, so that it can go among the MMAs.
  template <int Parts = 1>
  __device__ __forceinline__ void copy_usual_turns(bool wanted, uint32_t stage, int part = 0) {
    constexpr int kTurns = Shape.usual_turns();
#pragma unroll
    for (int turn = ceil_div(part * kTurns, Parts); turn < ceil_div((part + 1) * kTurns, Parts); ++turn) {
      copy_turn(wanted, stage, turn, x_);
      x_ += turn + 1 < kTurns ? layout_.inputs_per_turn : layout_.inputs_to_next_chunk;
    }
    if (part == Parts - 1) inputs_left_ -= kChunkK;
  }

  __device__ __forceinline__ void copy_extra_turns(bool wanted, uint32_t stage) const {
    constexpr int kFirst = Shape.usual_turns();
    if (!wanted || layout_.turns <= kFirst) return;
    const uint16_t* from = x_ + kFirst * layout_.inputs_per_turn;
#pragma unroll
    for (int turn = kFirst; turn < Shape.most_turns(); ++turn) {
      if (turn == 2 * kFirst && kFirst > 2 && layout_.turns <= turn) break;
      copy_turn(true, stage, turn, from);
      from += layout_.inputs_per_turn;
    }
  }

 private:
  static constexpr int kBlockBytes = kTilesPerBlock * TileBytes, kStripBytes = Shape.warp_tiles * TileBytes;

  __device__ __forceinline__ void copy_turn(bool wanted, uint32_t stage, int turn,
                                            const uint16_t* from) const {
    const int bytes = inputs_left_ > 0 ? 16 : 0;  // the tail must be zeros: NaN times a weight of zero is NaN
    const uint32_t to = stage + rows_offset_ + turn * layout_.rows_per_turn.value * kPaddedRowBytes;
    ptx::cp_async(wanted && turn < turns_, to, from, bytes);
  }

  const Layout& layout_;
  const uint8_t* weights_;
  const uint16_t* x_;
  uint32_t in_strip_, weights_offset_, rows_offset_;
  int turns_;  // in which this lane's row exists
  int inputs_left_;
};

// How pipelines that work side by side meet, and read each other's sums.
struct PipelinesOfCta {
  int pipeline_bytes;

  __device__ void publish() const { __syncthreads(); }
  __device__ FragC read(uint32_t in_first, int segment) const {
    return ptx::shared_as<const FragC>(in_first + segment * pipeline_bytes);
  }
  __device__ void leave() const {}
};

struct CtasOfCluster {
  __device__ __forceinline__ void publish() const {
    ptx::cluster_release();
    ptx::cluster_wait();
  }
  __device__ __forceinline__ FragC read(uint32_t in_own, int segment) const {
    return ptx::load_from_cluster(ptx::map_to_cta(segment, in_own));
  }
  // A CTA must outlive the others' reads.
  __device__ __forceinline__ void leave() const {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
};

// The split-K reduction, once every pipeline has written its sums. The pipelines deal out each warp's
// fragments. `address` is that of the lane's share of its first, in the CTA's first pipeline.
template <int Tiles, int Fragments, class Peers>
__device__ __forceinline__ void reduce_and_store(const MatmulParams& p, float rescale, int output,
                                                 RowTile rows, int segment, int segments, uint32_t address,
                                                 Peers peers) {
  Epilogue epilogue;
  Destination<1> destination;
  const auto prepare = [&](int fragment) {
    const int own = output + fragment / Fragments * kTileN;
    epilogue = Epilogue::load(p, rescale, rows.weight, own);
    destination = Destination<1>(p, own, rows.first + fragment % Fragments * 8 + lane_row(), rows.end);
  };
  int fragment = segment;
  if (fragment < Tiles * Fragments) prepare(fragment);
  peers.publish();
#pragma unroll 1
  while (fragment < Tiles * Fragments) {
    const auto read = [&](int from) { return peers.read(address + fragment * kFragmentBytes, from); };
    const FragC total[] = {add_segments(segments, read)};
    destination.store(p, epilogue, total);
    fragment += segments;
    if (Tiles * Fragments <= 2 || fragment >= Tiles * Fragments) break;
    prepare(fragment);
  }
  peers.leave();
}

// Launched with a block of (32, a pipeline's warps, pipelines), and a CTA or a cluster per tile.
template <class Format, int TileM, int WarpTiles, bool TotalInRegisters>
__global__ void __launch_bounds__(
    32 * (Tiling{TileM, WarpTiles, TotalInRegisters}.most_warps(kTraitsOf<Format>)), 1)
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
  const OutputTile tile = scheduler.tile_in_order(layout.cluster_k.quotient(blockIdx.x));
  if (scheduler.listed) [[unlikely]] {
    wait_for_previous_kernel();
    if (scheduler.skips(tile)) return;
  }
  const uint32_t lane = threadIdx.x, warp = threadIdx.y, pipeline = ptx::uniform(threadIdx.z);
  const int strip = tile.first_strip + warp / kShape.warps_m();
  const int first_row = warp % kShape.warps_m() * 8 * kFragments;               // in the tile
  const int first_segment = pipeline + layout.cluster_k.remainder(blockIdx.x);  // one of the two is zero
  const int first_chunk = layout.segment_chunks.first(first_segment);
  const int chunks = layout.segment_chunks.first(first_segment + layout.segments_per_pipeline) - first_chunk;
  const uint32_t ring = ptx::shared_address(shared) + pipeline * layout.pipeline_bytes;
  const uint32_t ring_end = ring + layout.stages * layout.stage_bytes;

  // Fill all stages but one. Weights need not wait for the kernel that writes the activations.
  const RowTile first_rows = scheduler.rows(tile.row_tile);
  Loader<kTileBytes, kShape> loader(p, layout, first_rows, warp, strip, first_chunk);
  const int prefetched = min(pdl.starts_early ? layout.stages - 1 : 1, chunks);
#pragma unroll 1
  for (int chunk = 0; chunk < prefetched; ++chunk)
    loader.copy_weights(true, ring + chunk * layout.stage_bytes);
  trigger_next_kernel(pdl);
  if (pdl.starts_early) wait_for_previous_kernel();
#pragma unroll 1
  for (int chunk = 0; chunk < layout.stages - 1; ++chunk) {
    const uint32_t stage = ring + chunk * layout.stage_bytes;
    if (chunk >= prefetched) loader.copy_weights(chunk < chunks, stage);
    loader.copy_extra_turns(chunk < chunks, stage);
    loader.copy_usual_turns(chunk < chunks, stage);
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
  RunningTotal<kTiles, kFragments, TotalInRegisters> total;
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
      const bool refills = chunks_left >= layout.stages;
      const auto refill = [&](int step) {
        constexpr int kParts = kShape.copy_parts(), kPartSteps = kSteps / kParts;
        if (step % kPartSteps) return;
        loader.template copy_weights<kParts>(refills, free_stage, step / kPartSteps);
        loader.template copy_usual_turns<kParts>(refills, free_stage, step / kPartSteps);
      };
      const auto row_address = [&](int fragment) { return stage + own_row + 8 * fragment * kPaddedRowBytes; };
      loader.copy_extra_turns(refills, free_stage);
      multiply_chunk<Format>(sums, stage + own_weights, row_address, refill);
      ptx::cp_async_commit();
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
  const int side_by_side = blockDim.z * layout.cluster_k.value;
  if (side_by_side == 1) {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const int own = output + t * kTileN;
      store_fragments(p, Epilogue::load(p, Format::kRescale, rows.weight, own), own, rows, sums[t]);
    }
  } else {
    // The sums take the stages' place.
    const uint32_t own_sums = warp * kTiles * kFragments * kFragmentBytes + 16 * lane;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTiles * kFragments; ++i) {
      ptx::shared_as<FragC>(ring + own_sums + i * kFragmentBytes) = sums[i / kFragments][i % kFragments];
    }
    const auto reduce = [&](auto peers) {
      reduce_and_store<kTiles, kFragments>(p, Format::kRescale, output, rows, first_segment, side_by_side,
                                           ptx::shared_address(shared) + own_sums, peers);
    };
    if (layout.cluster_k.value == 1) reduce(PipelinesOfCta{layout.pipeline_bytes});
#if __CUDA_ARCH__ >= 900
    if (layout.cluster_k.value > 1) reduce(CtasOfCluster{});
#endif
  }
  flush_writes(pdl);
#else
  __trap();  // the `wgmma` kernels take its place, so this build spares itself the time to compile it
#endif
}

}  // namespace jax_nvfp4::multistage
