// The `wgmma` kernel for many rows, on sm_90a. It computes the segments of K one after another, and keeps a
// running total, which gives the bits that adding them at the end does.
//
// It is persistent: a CTA stays on its SM and takes tile after tile, of `TileM` rows by a block of 64 outputs
// for each of its two consumer warpgroups. A third warpgroup has the producer and two storing warps. Two CTAs
// may be a cluster, in one of two ways:
//
//   cluster_n = 2   They have adjacent outputs, and each multicasts half of the activations to both.
//   cluster_k = 2   They have the same tile, and take its segments in turn.
//
// If the last tiles would leave half of the SMs idle, each becomes two tiles for one consumer.
#pragma once

#include "matmul/hopper/main_loop.cuh"
#include "matmul/hopper/wide_store.cuh"
#include "matmul/store.cuh"

namespace jax_nvfp4::wide {

// The split-K reduction for cluster_k = 2. CTA c keeps the total of consumer c, and the other CTA's consumer
// c sends it each segment's sums through its reduction buffer, which is [fragment][thread].
template <class Pipeline>
struct PairReduction {
  const Pipeline& pipeline;
  int parity = 0;

  __device__ uint32_t buffer() const { return pipeline.reduction + threadIdx.x % 128 * 16; }
  __device__ uint32_t remote(uint32_t address) const {
    return ptx::map_to_cta(1 - pipeline.rank_in_cluster(), address);
  }

  // Also before the CTA ends, since it must outlive the other's arrivals.
  __device__ void wait_until_read() const {
    ptx::mbarrier_wait(pipeline.remote_reduction_empty(), parity ^ 1);
  }

  template <int Fragments>
  __device__ __forceinline__ void send(const FragC (&sums)[Fragments]) {
    const uint32_t to = remote(buffer()), full = remote(pipeline.reduction_full());
    wait_until_read();
#pragma unroll
    for (int f = 0; f < Fragments; ++f) ptx::store_async(to + 4 * f * kFragmentBytes, sums[f], full);
    parity ^= 1;
  }

  template <int Fragments>
  __device__ __forceinline__ void receive_and_add(FragC (&total)[Fragments]) {
    const bool is_leader = threadIdx.x % 32 == 0;
    if (is_leader) ptx::mbarrier_arrive_expect(pipeline.reduction_full(), Fragments * kFragmentBytes);
    ptx::mbarrier_wait(pipeline.reduction_full(), parity);
    const FragC* sums = &ptx::shared_as<const FragC>(buffer());
#pragma unroll
    for (int f = 0; f < Fragments; ++f) total[f] = add(total[f], sums[128 * f]);
    ptx::fence_proxy_async();
    ptx::mbarrier_arrive_cluster_if(true, remote(pipeline.remote_reduction_empty()), 1);
    parity ^= 1;
  }
};

// A consumer warpgroup.
template <class Format, class Pipeline, class MaybeHeads>
__device__ __forceinline__ void consume(Pipeline pipeline, const MatmulParams& p, const MaybeHeads& heads,
                                        int consumer) {
  constexpr int kFragments = Pipeline::kTileM / 8;
  constexpr bool kHasTotal = Pipeline::kTileM <= kMostRowsWithTotal;  // otherwise there is only one segment
  constexpr MainLoopOptions kOptions = {.short_of_registers = Pipeline::kTileM == kMostRowsWithTotal};
  const TileScheduler& scheduler = pipeline.scheduler;
  const Layout& layout = pipeline.layout;
  const bool splits_k = kHasTotal && !kHasHeads<MaybeHeads> && layout.cluster_k > 1;
  const bool sends = splits_k && consumer != pipeline.rank_in_cluster();
  PairReduction<Pipeline> reduction{pipeline};

#pragma unroll 1
  for (int item = blockIdx.x; item < scheduler.items; item += gridDim.x) {
    // The next tile. A halved one is a CTA's last, and has no work for the second consumer.
    if (consumer >= scheduler.strips_of_item(item)) return;
    pipeline.release_as(kConsumers / scheduler.strips_of_item(item));
    const OutputTile tile = scheduler.tile_of_item(item);
    if (scheduler.skips(tile)) continue;
    const int output = tile.first_strip * kBlockN + threadIdx.x / 4 * 2;
    const uint32_t prefetched = prefetch_epilogue(p, heads, scheduler.rows(tile.row_tile).weight, output);

    // Its segments. CTA 0 has the even ones, so in CTA 1 the sums that arrive come before its own.
    FragC total[kFragments];
#pragma unroll
    for (FragC& fragment : total) fragment = no_addends();
    int segment = kHasTotal ? pipeline.first_segment() : 0;
#pragma unroll 1
    do {
      FragC sums[kFragments] = {};
      multiply_segment<Format, kOptions>(pipeline, ptx::uniform(layout.segment_chunks.size(segment)), sums);
      pipeline.release(0);
      if (sends) {
        reduction.send(sums);
      } else {
        if (splits_k && consumer == 1) reduction.receive_and_add(total);
#pragma unroll
        for (int f = 0; f < kFragments; ++f) total[f] = kHasTotal ? add(total[f], sums[f]) : sums[f];
        if (splits_k && consumer == 0) reduction.receive_and_add(total);
      }
      segment += layout.cluster_k;
    } while (kHasTotal && segment < layout.segments);

    // Its results.
    ptx::keep_alive(prefetched);
    const RowTile rows = scheduler.rows(tile.row_tile);
    if constexpr (kHasHeads<MaybeHeads>) {
      finish_heads(p, heads, Format::kRescale, tile, rows, pipeline.reduction, total);
    } else {
      const Epilogue epilogue = Epilogue::load(p, Format::kRescale, rows.weight, output);
      if (!kTraitsOf<Format>.scales_sums() && layout.tma_stores) {
        pipeline.wait(0);
        pipeline.wait(1);
        if (sends) {
          pipeline.release_stage();
        } else {
          write_box<typename Format::Type>(p, epilogue, pipeline.box(consumer), total);
          hand_over_box(consumer);
        }
        pipeline.advance();
      } else if (!sends) {
        store_fragments(p, epilogue, output, rows, total);
      }
    }
  }
  if (sends) reduction.wait_until_read();
}

// Launched with a CTA per SM.
template <class Format, int TileM, class MaybeHeads>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(Pdl pdl, const __grid_constant__ MatmulParams p, const __grid_constant__ TileScheduler scheduler,
           const __grid_constant__ Layout layout, const __grid_constant__ TensorMaps maps,
           const __grid_constant__ MaybeHeads heads) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kProducerRegisters = 24, kConsumerRegisters = 240;
  static_assert(128 * (kProducerRegisters + kConsumers * kConsumerRegisters) <= 65536);
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  using OwnPipeline = Pipeline<Format::Tile::kBytes, TileM>;
  const OwnPipeline pipeline{scheduler, layout, uint32_t(ptx::uniform(ptx::shared_address(shared)))};
  const int warpgroup = ptx::uniform(threadIdx.x / 128);
  trigger_next_kernel(pdl);

  // A thread initializes each box's mbarriers. This kernel fetches no weights early.
  if (threadIdx.x < 2 * layout.stages) {
    ptx::prefetch_tensor_map(&maps.x);
    ptx::mbarrier_init(pipeline.full(threadIdx.x), 1);
    ptx::mbarrier_init(pipeline.empty(threadIdx.x), 128 * kConsumers * scheduler.cluster_n);
    if (threadIdx.x == 0) ptx::mbarrier_init(pipeline.reduction_full(), 4);  // each warp announces its bytes
    if (threadIdx.x == 1) ptx::mbarrier_init(pipeline.remote_reduction_empty(), 128);
    ptx::fence_mbarrier_init();
  }
  __syncthreads();
  if (scheduler.cluster > 1) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
  wait_for_previous_kernel();

  if (warpgroup == kConsumers) {
    ptx::give_up_registers<kProducerRegisters>();
    const int warp = ptx::uniform(threadIdx.x / 32) % 4;
    if (warp == 0) {
      if (ptx::elect_one()) Producer<OwnPipeline, MaybeHeads>{pipeline, p, heads, maps}.run();
    } else if (!kHasHeads<MaybeHeads> && layout.tma_stores && warp <= kConsumers) {
      store_boxes(pipeline, p, &maps.out, warp - 1);
      flush_writes(pdl);
    }
  } else {
    ptx::take_registers<kConsumerRegisters>();
    consume<Format>(pipeline, p, heads, warpgroup);
    flush_writes(pdl);
  }
#else
  __trap();  // plans pick this kernel only where the sm_90a code is loaded
#endif
}

}  // namespace jax_nvfp4::wide
