// The warpgroup kernel's shared memory, and each warp's place in it.
//
// A CTA has a *pipeline* for each segment of K that it computes: a ring of stages, which a producer warp
// fills and the consumer warpgroups empty. Pipelines share nothing until they add up their sums. Each is:
//
//   activations [slots] | weights [stages][consumers_n] | reduction buffer | mbarriers | the norm's sums
//
// With `sums_in_ring`, the reduction buffer lies over the ring, which leaves room for a deeper one.
//
// There is a slot of activations for each stage; or, where the kernel normalizes them, for each chunk of the
// segment. A slot is two TMA boxes of 64 inputs, with the 128-byte swizzle.
#pragma once

#include "device/ptx_hopper.cuh"
#include "device/wgmma.cuh"
#include "matmul/hopper/warpgroup_plan.h"

namespace jax_nvfp4::warpgroup {

template <int TileBytes, int TileM>
struct Pipeline {
  static constexpr int kTileM = TileM;
  static constexpr int kBlockBytes = kTilesPerBlock * TileBytes;
  static constexpr int kSlotBytes = TileM * kChunkRowBytes;
  static constexpr int kBoxBytes = kSlotBytes / 2;
  static_assert(kBoxBytes % kSwizzleBytes == 0, "every box starts where the swizzle does");

  const MatmulParams& p;
  const TileScheduler& scheduler;
  const Layout& layout;
  const uint32_t shared;  // the CTA's first byte

  // This warp's role. The consumer warpgroups come first and then the producer warps, each dealt round the
  // pipelines.
  const uint32_t lane = threadIdx.x % 32, warp = ptx::uniform(threadIdx.x / 32);
  const bool is_producer = warp >= layout.first_producer_warp;
  const int rank_in_role = is_producer ? warp - layout.first_producer_warp : warp / 4;
  const int index = layout.pipelines.remainder(rank_in_role);  // of this pipeline in the CTA
  const int rank = layout.pipelines.quotient(rank_in_role);    // among its consumers, or among its producers

  // The CTA's tile, whose strips are blocks, and this pipeline's segment. The longer segments come first, and
  // so are spread over the cluster.
  const OutputTile tile = scheduler.tile_at(layout.cluster_k.quotient(blockIdx.x), blockIdx.y);
  const int rank_k = layout.cluster_k.remainder(blockIdx.x);
  const int segment = segment_of(index);
  const int chunks = layout.segment_chunks.size(segment);

  // Shared addresses.
  const uint32_t activations = shared + index * layout.pipeline_bytes;
  const uint32_t weights = activations + layout.activation_slots * kSlotBytes;
  const uint32_t reduction = activations + layout.reduction_offset;
  const uint32_t barriers = activations + layout.barriers_offset;

  __device__ uint32_t full(int stage) const { return barriers + 8 * stage; }
  __device__ uint32_t empty(int stage) const { return barriers + 8 * (kMaxBarrierPairs + stage); }
  __device__ uint32_t sums_arrived() const { return barriers + 8 * 2 * kMaxBarrierPairs; }

  // What to add to one of these addresses, to get the same place in another of the CTA's pipelines.
  __device__ uint32_t offset_to(int pipeline) const { return (pipeline - index) * layout.pipeline_bytes; }

  __device__ int segment_of(int pipeline) const { return pipeline * layout.cluster_k.value + rank_k; }
  __device__ int first_chunk() const { return layout.segment_chunks.first(segment); }
  __device__ RowTile rows() const { return scheduler.rows(tile.row_tile); }
  __device__ bool is_clustered() const { return layout.cluster.value > 1; }

  // A consumer's: its weight tile among the CTA's.
  __device__ int tile_in_cta() const { return kTilesPerBlock * rank + warp % 4; }

  // In all of the CTA's pipelines, but without the consumers that have no block.
  __device__ int consumer_threads() const { return 128 * tile.strips * layout.pipelines.value; }
  __device__ void sync_consumers() const { ptx::sync_named(consumer_threads()); }

  // For consumers. After this, no ring of the cluster is read or filled any more.
  __device__ __forceinline__ void wait_for_all_main_loops() const {
    if (!is_clustered()) return sync_consumers();
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }

  // Every warp calls this once, after initializing the mbarriers that are its to initialize.
  __device__ __forceinline__ void barriers_ready() const {
    ptx::sync_cta();
    if (is_clustered()) ptx::cluster_arrive();
  }

  // A consumer's place in the ring, for `multiply_segment`. A chunk comes and goes whole. Every thread
  // releases it: one lane for its warp would be no faster, and racecheck could not follow that.
  struct Cursor {
    const Pipeline& pipeline;
    int stage = 0, slot = 0, previous_stage = 0, parity = 0;

    __device__ void wait(int half) const {
      if (half == 0) ptx::mbarrier_wait(pipeline.full(stage), parity);
    }
    __device__ uint32_t weight_tile() const {
      return pipeline.weights + pipeline.tile_in_cta() * TileBytes +
             stage * pipeline.layout.weight_stage_bytes;
    }
    __device__ uint32_t activations(int half) const {
      const int own_slot = TileM == kTileMForNorm ? slot : stage;  // otherwise the two are equal
      return ptx::descriptor_address(pipeline.activations) + own_slot * (kSlotBytes / 16) +
             half * (kBoxBytes / 16);
    }
    __device__ void release(int half) const {
      if (half == 0) ptx::mbarrier_arrive(pipeline.empty(previous_stage));
    }
    __device__ void advance() {
      previous_stage = stage;
      if (++stage == pipeline.layout.stages) {
        stage = 0;
        parity ^= 1;
      }
      if (++slot == pipeline.layout.activation_slots) slot = 0;
    }
  };
};

}  // namespace jax_nvfp4::warpgroup
