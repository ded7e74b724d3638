// The `wgmma` kernel for few rows, on sm_90a. It computes the segments of K side by side. With
// consumers_n = consumers_k = cluster_k = 2:
//
//                             CTA 0                       CTA 1              a cluster, with the same outputs
//                    pipeline 0    pipeline 1    pipeline 0    pipeline 1
//                    segment 0     segment 2     segment 1     segment 3
//   64 outputs       consumer      consumer      consumer      consumer      a warpgroup each
//   the next 64      consumer      consumer      consumer      consumer
//                    producer      producer      producer      producer      a warp each
//
// A producer loads each chunk's activations and weights into its pipeline. A consumer decodes its block of
// weights into registers and multiplies it by the activations. At the end the pipelines add up their sums.
#pragma once

#include "matmul/hopper/main_loop.cuh"
#include "matmul/hopper/warpgroup_load.cuh"
#include "matmul/hopper/warpgroup_reduce.cuh"
#include "matmul/weights.cuh"

namespace jax_nvfp4::warpgroup {

template <class Format, class Pipeline, class MaybeHeads>
__device__ __forceinline__ void consume(const Pipeline& pipeline, const MaybeHeads& heads, Pdl pdl,
                                        int weight) {
  constexpr FormatTraits kTraits = kTraitsOf<Format>;
  constexpr int kTileM = Pipeline::kTileM, kFragments = kTileM / 8;
  constexpr MainLoopOptions kOptions = {
      .short_of_registers = kTileM > 64 || (kTileM == 64 && kTraits.weight_terms > 1),
      .release_eagerly = releases_eagerly(kTraits, kTileM)};
  // With registers to spare, the reduction's addresses are worked out while the first weights arrive.
  constexpr bool kPreparesReduction = kTileM <= 16 && !kTraits.scales_sums() && kTraits.weight_terms == 1;
  using Reduction = std::conditional_t<kHasHeads<MaybeHeads>, HeadReduction<Pipeline, kFragments>,
                                       FragmentReduction<Pipeline, kFragments>>;
  const MatmulParams& p = pipeline.p;

  // One thread of each pipeline initializes the mbarriers that consumers arrive on.
  if (pipeline.tile_in_cta() == 0 && ptx::elect_one()) {
#pragma unroll 1
    for (int stage = 0; stage < pipeline.layout.stages; ++stage) {
      ptx::mbarrier_init(pipeline.empty(stage), 128 * pipeline.tile.strips);
    }
    if (pipeline.is_clustered()) {
      ptx::mbarrier_init(pipeline.sums_arrived(), 1);
      ptx::mbarrier_arrive_expect(pipeline.sums_arrived(),
                                  Reduction::incoming_fragments(pipeline) * kFragmentBytes);
    }
    ptx::fence_mbarrier_init();
  }
  pipeline.barriers_ready();
  if (pipeline.rank >= pipeline.tile.strips) return;  // this CTA is a block short
  if (pipeline.is_clustered()) ptx::cluster_wait();   // the other CTAs' mbarriers are ready too

  // What can be done before the activations are there.
  const int output = pipeline.tile.first_strip * kBlockN + pipeline.tile_in_cta() * kTileN + lane_output();
  const uint32_t prefetched = prefetch_epilogue(p, heads, weight, output);
  if constexpr (kTileM == kTileMForNorm) {
    if (p.source == ActivationSource::kNormalized) normalize_activations(pipeline);
  }
  if (pdl.starts_early) wait_for_previous_kernel();

  // The main loop, and the reduction.
  FragC sums[kFragments] = {};
  typename Pipeline::Cursor cursor{pipeline};
  Reduction reduction(pipeline, heads, Format::kRescale, output);
  if constexpr (kPreparesReduction) reduction.prepare();
  multiply_segment<Format, kOptions>(cursor, pipeline.chunks, sums);
  ptx::keep_alive(prefetched);
  if constexpr (kTileM >= kLeastTileMForSumsInRing) {
    if (pipeline.layout.sums_in_ring) pipeline.wait_for_all_main_loops();
  }
  reduction.template finish<kPreparesReduction>(sums);
  flush_writes(pdl);
}

// Launched with a grid of (CTAs along N and K, row tiles). With `Heads`, a cluster has one head.
template <class Format, int TileM, class MaybeHeads>
__global__ void __launch_bounds__(most_consumers(TileM) * (128 + 32), 1)
    kernel(Pdl pdl, const __grid_constant__ MatmulParams p, const __grid_constant__ TileScheduler scheduler,
           const __grid_constant__ Layout layout, const __grid_constant__ CUtensorMap x,
           const __grid_constant__ MaybeHeads heads) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  using OwnPipeline = Pipeline<Format::Tile::kBytes, TileM>;
  const OwnPipeline pipeline{p, scheduler, layout, uint32_t(ptx::uniform(ptx::shared_address(shared)))};

  int weight = 0;
  if (scheduler.listed) [[unlikely]] {
    wait_for_previous_kernel();
    if (scheduler.skips(pipeline.tile)) return;  // as the whole cluster does
    weight = pipeline.rows().weight;
  }

  if (pipeline.is_producer) {
    const uint8_t* first_block =
        block_address<OwnPipeline::kBlockBytes>(p, heads, weight, pipeline.tile.first_strip, layout.chunks);
    Producer<OwnPipeline>{pipeline, first_block, pdl.starts_early}.run(&x);
  } else {
    trigger_next_kernel(pdl);
    consume<Format>(pipeline, heads, pdl, weight);
  }
#else
  __trap();  // plans pick this kernel only where the sm_90a code is loaded
#endif
}

}  // namespace jax_nvfp4::warpgroup
