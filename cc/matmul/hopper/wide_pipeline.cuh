// The wide kernel's shared memory: one pipeline, which a producer thread fills and both consumers empty.
//
//   activations [stages][2 halves] | weights [stages][2 consumers] | reduction buffer | mbarriers
//
// Each half of a stage's activations is one TMA box, and has its own `full` and `empty` mbarriers, since only
// two or three whole stages fit. The weights come and go with the first half.
//
// With `tma_stores`, one more stage goes round after a tile's last chunk. It has no chunk, and lends each
// consumer a box for its results (`wide_store.cuh`).
#pragma once

#include "device/ptx_hopper.cuh"
#include "device/wgmma.cuh"
#include "matmul/hopper/wide_plan.h"
#include "matmul/weights.cuh"

namespace jax_nvfp4::wide {

// Each warp has its own copy, which also keeps its place in the ring.
template <int TileBytes, int TileM>
struct Pipeline {
  static constexpr int kTileM = TileM;
  static constexpr int kBlockBytes = kTilesPerBlock * TileBytes;
  static constexpr int kBoxRowBytes = kChunkRowBytes / 2, kBoxBytes = TileM * kBoxRowBytes;
  static_assert(kBoxBytes % kSwizzleBytes == 0, "every box starts where the swizzle does");

  const TileScheduler& scheduler;
  const Layout& layout;
  const uint32_t boxes;  // the CTA's first byte
  const uint32_t weights = boxes + layout.stages * 2 * kBoxBytes;
  const uint32_t reduction = weights + layout.stages * kConsumers * kBlockBytes;
  const uint32_t barriers = reduction + layout.reduction_bytes;
  int stage = 0, parity = 0;
  uint32_t arrivals = 0, other_empty = 0, tells_other = 0;  // see `release_as`

  // `box` counts through the stages: 2 * stage + half.
  __device__ uint32_t full(int box) const { return barriers + 8 * box; }
  __device__ uint32_t empty(int box) const { return barriers + 8 * (kMaxBarrierPairs + box); }
  __device__ uint32_t reduction_full() const { return barriers + 8 * 2 * kMaxBarrierPairs; }
  __device__ uint32_t remote_reduction_empty() const { return reduction_full() + 8; }
  __device__ uint32_t box(int half) const { return boxes + (2 * stage + half) * kBoxBytes; }

  __device__ int rank_in_cluster() const { return blockIdx.x & (scheduler.cluster - 1); }
  // This CTA takes every `cluster_k`th segment, from this one.
  __device__ int first_segment() const { return blockIdx.x & (layout.cluster_k - 1); }

  // Whether this CTA ends up with a consumer's total.
  __device__ bool finishes(const OutputTile& tile, int consumer) const {
    return layout.cluster_k > 1 ? consumer == rank_in_cluster() : consumer < tile.strips;
  }

  // A box is empty once every consumer thread has arrived, in every CTA that multicasts into it. A warp may
  // have to arrive for others too: for the idle consumer of a halved tile, or as a storing warp for a
  // consumer. From now on, this one arrives for so many warps.
  __device__ void release_as(int warps) {
    arrivals = warps;
    other_empty = ptx::map_to_cta(rank_in_cluster() ^ (scheduler.cluster_n - 1), empty(0));
    tells_other = scheduler.cluster_n > 1 && threadIdx.x % 32 == 0;
    ptx::pin(arrivals);
    ptx::pin(other_empty);
    ptx::pin(tells_other);
  }
  // Each lane arrives for its own reads of the weights, which racecheck can follow. The other CTA writes only
  // activations here, which `wgmma` reads for the whole warp, so one lane tells it.
  __device__ void release_box(int box) const {
    ptx::mbarrier_arrive(empty(box), arrivals);
    ptx::mbarrier_arrive_cluster_if(tells_other, other_empty + 8 * box, 32 * arrivals);
  }
  __device__ void release_stage() const {
    release_box(2 * stage);
    release_box(2 * stage + 1);
  }

  // A consumer's cursor, for `multiply_segment`.
  __device__ void wait(int half) const { ptx::mbarrier_wait(full(2 * stage + half), parity); }
  __device__ uint32_t weight_tile() const {
    return weights + stage * kConsumers * kBlockBytes + threadIdx.x / 32 * TileBytes;
  }
  __device__ uint32_t activations(int half) const {
    return ptx::descriptor_address(boxes) + (2 * stage + half) * (kBoxBytes / 16);
  }
  __device__ void release(int half) const {
    const int last_of_previous_stage = 2 * (stage ? stage : layout.stages) - 1;
    release_box(half ? 2 * stage : last_of_previous_stage);
  }
  __device__ void advance() {
    if (++stage == layout.stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// The one thread that issues the CTA's loads. It runs ahead into the next tile.
template <class Pipeline, class MaybeHeads>
struct Producer {
  static constexpr int kBlockBytes = Pipeline::kBlockBytes;

  Pipeline pipeline;
  const MatmulParams& p;
  const MaybeHeads& heads;
  const TensorMaps& maps;
  const TileScheduler& scheduler = pipeline.scheduler;
  const Layout& layout = pipeline.layout;

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int item = blockIdx.x; item < scheduler.items; item += gridDim.x) {
      const OutputTile tile = scheduler.tile_of_item(item);
      if (scheduler.skips(tile)) continue;
#pragma unroll 1
      for (int segment = pipeline.first_segment(); segment < layout.segments; segment += layout.cluster_k) {
        load_segment(tile, segment);
      }
      if (layout.tma_stores) lend_stage(tile);
    }

    // A CTA must outlive the other's arrivals on its mbarriers.
#pragma unroll 1
    for (int i = 0; i < layout.stages && scheduler.cluster_n > 1; ++i) {
      acquire(0);
      acquire(1);
      pipeline.advance();
    }
  }

  // Waits until a half of the stage is empty, and returns its `full` mbarrier.
  __device__ __forceinline__ uint32_t acquire(int half) const {
    ptx::mbarrier_wait(pipeline.empty(2 * pipeline.stage + half), pipeline.parity ^ 1);
    return pipeline.full(2 * pipeline.stage + half);
  }

  __device__ int box_bytes() const { return scheduler.rows_per_tile * Pipeline::kBoxRowBytes; }

  __device__ __forceinline__ void load_segment(const OutputTile& tile, int segment) {
    const RowTile rows = scheduler.rows(tile.row_tile);
    const uint64_t policy = ptx::cache_policy(/*once=*/scheduler.row_tiles == 1);
    const int first = layout.segment_chunks.first(segment), end = first + layout.segment_chunks.size(segment);
    const int own_rows =
        pipeline.rank_in_cluster() * scheduler.rows_per_tile / 2;  // the first that it multicasts
    const uint8_t* from[kConsumers];
#pragma unroll
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      // A block past the last repeats it, and is not stored.
      const int block = min(tile.first_strip + consumer, (p.n - 1) / kBlockN);
      from[consumer] = block_address<kBlockBytes>(p, heads, rows.weight, block, layout.chunks) +
                       int64_t{first} * kBlockBytes;
    }

#pragma unroll 1
    for (int chunk = first; chunk < end; ++chunk) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t full = acquire(half);
        ptx::mbarrier_arrive_expect(full, box_bytes() + (half == 0 ? tile.strips * kBlockBytes : 0));
#pragma unroll
        for (int consumer = 0; consumer < kConsumers && half == 0; ++consumer) {
          const uint32_t to = pipeline.weights + (pipeline.stage * kConsumers + consumer) * kBlockBytes;
          if (consumer < tile.strips) ptx::tma_load_bytes(to, from[consumer], kBlockBytes, full, policy);
          from[consumer] += kBlockBytes;
        }
        const int input = chunk * kChunkK + half * kChunkK / 2;
        if (scheduler.cluster_n == 1) {
          ptx::tma_load_box(pipeline.box(half), &maps.x, input, rows.first, full);
        } else {
          ptx::tma_multicast_box(pipeline.box(half) + own_rows * Pipeline::kBoxRowBytes, &maps.x, input,
                                 rows.first + own_rows, full);
        }
      }
      pipeline.advance();
    }
  }

  // Each consumer gets a box for its results, which holds their residual if there is one.
  __device__ __forceinline__ void lend_stage(const OutputTile& tile) {
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const uint32_t full = acquire(consumer);
      const bool loads = p.residual && pipeline.finishes(tile, consumer);
      ptx::mbarrier_arrive_expect(full, loads ? box_bytes() : 0);
      if (loads) {
        ptx::tma_load_box(pipeline.box(consumer), &maps.residual, (tile.first_strip + consumer) * kBlockN,
                          scheduler.rows(tile.row_tile).first, full);
      }
    }
    pipeline.advance();
  }
};

}  // namespace jax_nvfp4::wide
