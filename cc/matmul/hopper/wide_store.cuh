// The wide kernel's two ways to finish a tile through shared memory: TMA stores, and `fused_qkv`'s heads.
//
// A warp has only 16 outputs of a row, so stores from its registers are slow. Where it can, a consumer writes
// its 16-bit results into a box that the pipeline lends it, and goes on to the next tile while its *storing
// warp* has TMA write the box out. A row of the box is 128 bytes, or 64 with a GLU, and swizzled.
#pragma once

#include "device/pdl.cuh"
#include "matmul/heads.cuh"
#include "matmul/hopper/wide_pipeline.cuh"

namespace jax_nvfp4::wide {

// Where a consumer and its storing warp meet.
__device__ __forceinline__ void hand_over_box(int consumer) { ptx::sync_named(128 + 32, 2 + consumer); }

// Calls `write(address, sums)` for the lane's two outputs in each of its rows.
template <int RowBytes, int Fragments, class Write>
__device__ __forceinline__ void for_rows_of_box(uint32_t box, const FragC (&sums)[Fragments], Write write) {
  const uint32_t pair = threadIdx.x % 128 / 4;  // of outputs, among the block's 32
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    // The swizzle flips the bits that count 16 bytes by those that count 128. It repeats every eight rows.
    const uint32_t row = uint32_t(lane_row() + second) * RowBytes;
    uint8_t* const to = ptx::shared_pointer(box + row + (pair * (RowBytes / 32) ^ row / 128 * 16));
#pragma unroll
    for (int f = 0; f < Fragments; ++f) {
      write(to + 8 * f * RowBytes, sums_of_row(sums[f], second, /*two_terms=*/false));
    }
  }
}

// Each case is its own unrolled code, so that no element has a branch.
template <class Type, int Fragments>
__device__ __forceinline__ void write_box(const MatmulParams& p, const Epilogue& epilogue, uint32_t box,
                                          const FragC (&sums)[Fragments]) {
  const auto write_gated = [&](Glu glu) {
    for_rows_of_box<64>(box, sums, [&](uint8_t* to, float2 pair) {
      *reinterpret_cast<uint16_t*>(to) = round_to<Type>(epilogue.apply(pair, glu, nullptr).x, 0);
    });
  };
  if (p.glu == Glu::kSilu) {
    write_gated(Glu::kSilu);
  } else if (p.glu == Glu::kGelu) {
    write_gated(Glu::kGelu);
  } else if (p.residual) {
    for_rows_of_box<128>(box, sums, [&](uint8_t* to, float2 pair) {
      uint32_t& word = *reinterpret_cast<uint32_t*>(to);
      const float2 residual = {to_float<Type>(word, 0), to_float<Type>(word, 1)};
      const float2 results = epilogue.apply(pair, Glu::kNone, &residual);
      word = round_to<Type>(results.x, results.y);
    });
  } else {
    for_rows_of_box<128>(box, sums, [&](uint8_t* to, float2 pair) {
      const float2 results = epilogue.apply(pair, Glu::kNone, nullptr);
      *reinterpret_cast<uint32_t*>(to) = round_to<Type>(results.x, results.y);
    });
  }
  ptx::fence_proxy_async();
}

// A consumer's storing warp, which also releases the lent stage in the consumer's place.
template <class Pipeline>
__device__ __forceinline__ void store_boxes(Pipeline pipeline, const MatmulParams& p, const CUtensorMap* out,
                                            int consumer) {
  const TileScheduler& scheduler = pipeline.scheduler;
  const Layout& layout = pipeline.layout;
  const bool is_leader = threadIdx.x % 32 == 0;
  if (is_leader) ptx::prefetch_tensor_map(out);
#pragma unroll 1
  for (int item = blockIdx.x; item < scheduler.items; item += gridDim.x) {
    // Skip the stages of the tile's chunks.
#pragma unroll 1
    for (int segment = pipeline.first_segment(); segment < layout.segments; segment += layout.cluster_k) {
      pipeline.stage = (pipeline.stage + layout.segment_chunks.size(segment)) % layout.stages;
    }
    const OutputTile tile = scheduler.tile_of_item(item);
    if (pipeline.finishes(tile, consumer)) {
      hand_over_box(consumer);
      if (is_leader) {
        ptx::tma_store_box(out, results_of((tile.first_strip + consumer) * kBlockN, p.glu),
                           scheduler.rows(tile.row_tile).first, pipeline.box(consumer));
      }
      pipeline.release_as(4 * kConsumers / tile.strips);
      pipeline.release_stage();
    }
    pipeline.advance();
  }
  if (is_leader) ptx::tma_wait_for_stores();
}

// A tile's sums become lines (`heads.cuh`), `kHeadRowsAtOnce` rows at a time. The consumers' threads then
// regroup, so that each has one slice of a head in one pair of rows.
template <int Fragments>
__device__ __forceinline__ void finish_heads(const MatmulParams& p, const Heads& heads, float rescale,
                                             const OutputTile& tile, RowTile rows, uint32_t lines,
                                             const FragC (&sums)[Fragments]) {
  static_assert(kHeadRowsAtOnce / 2 * (kBlockN / 8) == 128, "a thread for each slice of each pair");
  constexpr int kAtOnce = kHeadRowsAtOnce / 8;  // fragments
  const int blocks = tile.strips, line = line_bytes(blocks);
  const int pair = threadIdx.x / 8 >> (blocks - 1), slice_in_tile = threadIdx.x & (8 * blocks - 1);
  const SliceOfSums slice(p, heads, rescale, 8 * tile.first_strip + slice_in_tile,
                          kBlockN * tile.first_strip);
  const uint32_t own_sums = lines + threadIdx.x % 4 * line + threadIdx.x / 4 * 16;  // in a fragment's 4 lines

#pragma unroll 1
  for (int first = 0; rows.first + 8 * first < rows.end; first += kAtOnce) {
    HeadSlice::Row row_operands[2];
    slice.fetch_pair(row_operands, rows.first + 8 * first + 2 * pair, rows.end);
    ptx::sync_named(128 * blocks);  // the lines before have been read
#pragma unroll
    for (int f = 0; f < Fragments; ++f) {  // predicated, since registers cannot be indexed
      ptx::store_shared_if(first == f / kAtOnce * kAtOnce, own_sums + f % kAtOnce * 4 * line, sums[f]);
    }
    ptx::sync_named(128 * blocks);
    slice.finish_pair(row_operands, /*segments=*/1, [&](int) { return lines + pair * line; });
  }
}

}  // namespace jax_nvfp4::wide
