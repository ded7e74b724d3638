// The `mma.sync` kernel whose warps work alone. It takes the portable path's shortest calls, and on any GPU a
// weight whose segments are longer than one run.
//
//   CTA:   strip 0: 16 or 32 outputs     warp 0: segment 0 | warp 1: segment 1 | ...
//          strip 1: the next ones        ...
//
// Each warp copies its own weights and activations through its own ring of stages in shared memory, so warps
// meet only once, to add their segments. A stage is the weight tiles of a chunk, and then its padded rows.
#pragma once

#include "device/pdl.cuh"
#include "matmul/portable/main_loop.cuh"
#include "matmul/portable/warp_plan.h"
#include "matmul/store.cuh"
#include "matmul/weights.cuh"

namespace jax_nvfp4::warp {

// Launched with a block of (32, segments, strips), and a grid of (CTAs along N, row tiles).
template <class Format, int TileM>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    kernel(Pdl pdl, const MatmulParams p, const TileScheduler scheduler, const Layout layout) {
  constexpr int kTiles = tiles_per_warp(kTraitsOf<Format>), kFragments = TileM / 8;
  constexpr int kTileBytes = Format::Tile::kBytes, kWeightBytes = kTiles * kTileBytes;
  constexpr int kBlockBytes = kTilesPerBlock * kTileBytes;
  static_assert(kTiles <= 2 && kTilesPerBlock % kTiles == 0, "a warp's tiles must be adjacent in memory");
  constexpr int kFewestRows = TileM - 7;  // or the plan would have a smaller tile
  static_assert(kTiles * kFragments * kFragmentBytes <= kWeightBytes + kFewestRows * kPaddedRowBytes,
                "the sums reuse a stage");
  extern __shared__ __align__(16) uint8_t rings[];

  // This warp's work, and its ring.
  const OutputTile tile = scheduler.tile_at(blockIdx.x, blockIdx.y);
  if (scheduler.listed) wait_for_previous_kernel();
  if (scheduler.skips(tile)) return;
  const RowTile rows = scheduler.rows(tile.row_tile);
  const uint32_t lane = threadIdx.x, segment = threadIdx.y, segments = blockDim.y;
  const uint32_t weight_tile = (tile.first_strip + threadIdx.z) * kTiles;
  const int first_chunk = layout.segment_chunks.first(segment);
  const int chunks = weight_tile * kTileN < p.n ? layout.segment_chunks.size(segment) : 0;
  const uint32_t ring_bytes = layout.stages * layout.stage_bytes;
  const uint32_t strip_rings = ptx::shared_address(rings) + threadIdx.z * segments * ring_bytes;
  const uint32_t ring = strip_rings + segment * ring_bytes;

  // Each call of these two copies the next chunk, if it is `wanted`.
  const uint8_t* weights =
      block_address<kBlockBytes>(p, NoHeads{}, rows.weight, weight_tile / kTilesPerBlock, layout.chunks) +
      uint64_t{uint32_t(first_chunk)} * kBlockBytes + (weight_tile % kTilesPerBlock * kTileBytes + 16 * lane);
  const auto copy_weights = [&](bool wanted, uint32_t stage) {
#pragma unroll
    for (int i = 0; i < kWeightBytes; i += 32 * 16) {
      const bool inside = i + 32 * 16 <= kWeightBytes || i + 16 * lane < kWeightBytes;
      ptx::cp_async(wanted && inside, stage + i + 16 * lane, weights + i);
    }
    weights += kBlockBytes;
  };
  copy_weights(chunks > 0, ring);  // first of all: a small call is mostly the wait for these

  const int row_count = rows.end - rows.first, own_row = lane / 16;  // half a warp copies a row
  int input = first_chunk * kChunkK + lane % 16 * 8;
  const auto* x = static_cast<const uint16_t*>(p.x.data) + int64_t{rows.first + own_row} * p.k;
  const uint32_t own_piece = kWeightBytes + own_row * kPaddedRowBytes + lane % 16 * 16;
  const auto copy_activations = [&](bool wanted, uint32_t stage) {
    const int bytes = input < p.k ? 16 : 0;  // the tail must be zeros: NaN times a weight of zero is NaN
    const int rows_left = wanted ? row_count - own_row : 0;
    const uint16_t* from = x + min(input, p.k - 8);
#pragma unroll
    for (int i = 0; i < TileM; i += 2, from += 2 * p.k) {
      ptx::cp_async(i < rows_left, stage + own_piece + i * kPaddedRowBytes, from, bytes);
    }
    input += kChunkK;
  };

  // Fill the ring. Weights need not wait for the kernel that writes the activations.
  const int prefetched = pdl.starts_early ? layout.stages : 1;
  if (pdl.starts_early) {
#pragma unroll 1
    for (int c = 1; c < prefetched; ++c) copy_weights(c < chunks, ring + c * layout.stage_bytes);
    wait_for_previous_kernel();
  }
#pragma unroll 1
  for (int c = 0; c < layout.stages; ++c) {
    if (c >= prefetched) copy_weights(c < chunks, ring + c * layout.stage_bytes);
    copy_activations(c < chunks, ring + c * layout.stage_bytes);
    ptx::cp_async_commit();
  }

  // Meanwhile, the epilogue's operands and the addresses. Rows that do not exist repeat the last.
  const int output = weight_tile * kTileN + lane_output();
  const Epilogue first_epilogue = Epilogue::load(p, Format::kRescale, rows.weight, output);
  const Epilogue last_epilogue =
      Epilogue::load(p, Format::kRescale, rows.weight, output + (kTiles - 1) * kTileN);
  uint32_t lane_rows[kFragments];
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    lane_rows[f] = kWeightBytes + min(int(8 * f + lane % 8), row_count - 1) * kPaddedRowBytes + lane / 8 * 16;
  }

  // The main loop, in runs that each start from zero.
  FragC totals[kTiles][kFragments] = {};
  uint32_t stage = ring;
#pragma unroll 1
  for (int run = 0; run < chunks; run += kLongestRun) {
    FragC sums[kTiles][kFragments] = {};
#pragma unroll 1
    for (int c = run; c < min(chunks, run + kLongestRun); ++c) {
      wait_for_copies(layout.stages - 1);
      __syncwarp();
      multiply_chunk<Format>(sums, stage, [&](int f) { return stage + lane_rows[f]; }, [](int) {});
      __syncwarp();
      if (c + layout.stages < chunks) {
        copy_weights(true, stage);
        copy_activations(true, stage);
      }
      ptx::cp_async_commit();
      stage += layout.stage_bytes;
      if (stage == ring + ring_bytes) stage = ring;
    }
#pragma unroll
    for (int i = 0; i < kTiles * kFragments; ++i) {
      const int t = i / kFragments, f = i % kFragments;
      totals[t][f] = run == 0 ? sums[t][f] : add(totals[t][f], sums[t][f]);
    }
  }

  // The split-K reduction. The ring is idle now and takes the sums, and the strip's warps deal out the
  // fragments.
#pragma unroll
  for (int i = 0; i < kTiles * kFragments; ++i) {
    ptx::shared_as<FragC>(ring + i * kFragmentBytes + 16 * lane) = totals[i / kFragments][i % kFragments];
  }
  __syncthreads();
#pragma unroll 1
  for (int i = segment; i < kTiles * kFragments; i += segments) {
    const int t = i / kFragments, f = i % kFragments;
    const FragC total[] = {add_segments(strip_rings + i * kFragmentBytes + 16 * lane, ring_bytes, segments)};
    Epilogue epilogue = first_epilogue;
    if (t) epilogue = last_epilogue;
    Destination<1>(p, output + t * kTileN, rows.first + 8 * f + lane_row(), rows.end)
        .store(p, epilogue, total);
  }
  flush_writes(pdl);
}

}  // namespace jax_nvfp4::warp
