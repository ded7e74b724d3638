// The grouped GEMM of `expert_matmul`, on every GPU. It multiplies by `mma.sync` or `wgmma`,
// in the dense kernels' main loops.
//
// It is persistent: a CTA takes tile after tile, each some of one expert's rows by a block of outputs for
// each consumer. The producer runs ahead across tiles, so the ring does not drain even where K is a few
// chunks.
//
// One warp sums the whole of K for its outputs, since several experts give every SM work without a split. Its
// segments are `kLongestRun` chunks each, from the first. That is FROZEN, as it decides the results' bits.
#pragma once

#include "experts/groups.cuh"
#include "experts/pipeline.cuh"
#include "experts/store.cuh"
#include "matmul/hopper/main_loop.cuh"
#include "matmul/portable/main_loop.cuh"
#include "matmul/running_total.cuh"

namespace jax_nvfp4::experts {

// A segment, at the first width that holds `rows`. It uses only so many of the fragments.
template <class Format, Widths All, int Width = All.least, class Pipeline>
__device__ __forceinline__ void multiply_rows(Pipeline& pipeline, int rows, int chunks,
                                              FragC (&sums)[1][All.most]) {
  if constexpr (Width < All.most) {
    if (rows > 8 * Width) return multiply_rows<Format, All, All.after(Width)>(pipeline, rows, chunks, sums);
  }
  FragC used[1][Width] = {};
  if constexpr (Pipeline::kWgmma) {
    // If MMAs were in flight from one chunk to the next, ptxas would keep their registers through every other
    // width's loop too, and run out.
    multiply_segment<Format, MainLoopOptions{.release_eagerly = true}>(pipeline, chunks, used[0]);
  } else {
    uint32_t own_row = threadIdx.x % 8 * kPaddedRowBytes + threadIdx.x / 8 * 16;
    ptx::pin(own_row);
    const auto row_address = [&](int f) { return pipeline.stage + own_row + 8 * f * kPaddedRowBytes; };
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      pipeline.wait(0);
      multiply_chunk<Format>(used, pipeline.weight_tile(), row_address, [](int) {});
      if constexpr (kHopper) ptx::fence_proxy_async();  // or TMA could overwrite weights that are being read
      pipeline.advance();
      pipeline.release(0);
    }
  }
#pragma unroll
  for (int f = 0; f < Width; ++f) sums[0][f] = used[0][f];
#pragma unroll
  for (int f = Width; f < All.most; ++f) ptx::leave_undefined(sums[0][f]);
}

// A consumer's warp.
template <class Format, Widths All, int Consumers, class Pipeline>
__device__ __forceinline__ void consume(Pipeline pipeline, const MatmulParams& p,
                                        const TileScheduler& scheduler, const int* slots, int consumer) {
  const Layout& layout = pipeline.layout;
#pragma unroll 1
  for (int item = blockIdx.x; item < scheduler.items; item += gridDim.x) {
    const auto [tile, rows] = Work(scheduler, item);
    const int count = rows.end - rows.first;
    if (Consumers > 1 && consumer >= tile.strips) {  // it only passes the stages on
#pragma unroll 1
      for (int chunk = 0; chunk < layout.chunks; ++chunk) {
        pipeline.wait(0);
        pipeline.advance();
        pipeline.release(0);
      }
      continue;
    }

    const int output = tile.first_strip * kBlockN + threadIdx.y * kTileN + lane_output();
    const Epilogue epilogue = Epilogue::load(p, Format::kRescale, rows.weight, output);
    FragC sums[1][All.most];
    RunningTotal<1, All.most, /*InRegisters=*/false> total;
#pragma unroll 1
    for (int first = 0;; first += kLongestRun) {
      multiply_rows<Format, All>(pipeline, count, min(layout.chunks - first, kLongestRun), sums);
      if (first > 0) total.add_to(sums);
      if (first + kLongestRun >= layout.chunks) break;
      total.save(sums);
    }
    scatter_fragments(p, epilogue, output, rows, slots, sums[0]);
  }
}

// Groups the slots in this CTA's shared memory.
__device__ __forceinline__ Groups make_own_groups(const MatmulParams& p, const Routing& routing,
                                                  const Layout& layout, uint8_t* shared) {
  RowTile* const tiles = reinterpret_cast<RowTile*>(shared + layout.groups_offset);
  int* const slots = reinterpret_cast<int*>(tiles + layout.most_tiles);
  int* const workspace = reinterpret_cast<int*>(shared + layout.ring_bytes);
  const Groups groups = {.tiles = tiles, .slots = slots, .tile_count = slots + routing.slots};
  const Grouper grouper(routing, groups, layout.tile_rows, 1 + p.two_terms, workspace);
  grouper.clear();
  if (!routing.ids_are_ready) wait_for_previous_kernel();
  int* const ids = workspace + grouper_words(routing.experts);
  grouper.copy_ids(ids);
  __syncthreads();
  if (grouper.group<4>(ids)) {
    __syncthreads();
    grouper.sort_shared_weights(ids);
  }
  return groups;
}

// Launched with a block of (32, the consumers' warps and then the producer's).
template <class Format, Size CtaSize>
__global__ void __launch_bounds__(32 * warps(CtaSize), most_ctas_per_sm(CtaSize, kTraitsOf<Format>))
    kernel(Pdl pdl, const __grid_constant__ MatmulParams p, const __grid_constant__ Routing routing,
           TileScheduler scheduler, const __grid_constant__ Layout layout, Groups groups) {
  constexpr Widths kWidths = widths(CtaSize, kHopper, kTraitsOf<Format>);
  constexpr int kConsumers = consumers(CtaSize);
  constexpr bool kMovesRegisters = kHopper && CtaSize == Size::kLarge;
  constexpr int kProducerRegisters = 56, kConsumerRegisters = 152;
  static_assert(!kMovesRegisters || 128 * (kProducerRegisters + kConsumers * kConsumerRegisters) <= 65536);
  using OwnPipeline = Pipeline<Format::Tile::kBytes, uses_wgmma(CtaSize, kHopper)>;
  using OwnProducer = Producer<OwnPipeline, producer_warps(CtaSize), 8 * kWidths.most>;
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  const OwnPipeline pipeline{layout, uint32_t(ptx::uniform(ptx::shared_address(shared)))};

  // The mbarriers, and the list of row tiles.
  if (threadIdx.y == 0 && threadIdx.x < layout.stages) {
    const uint32_t stage = pipeline.ring + threadIdx.x * layout.stage_bytes;
    ptx::mbarrier_init(pipeline.full(stage), OwnProducer::kArrivals);
    ptx::mbarrier_init(pipeline.empty(stage), 128 * kConsumers);
    if constexpr (kHopper) ptx::fence_mbarrier_init();
  }
  if (layout.groups_in_kernel) {
    groups = make_own_groups(p, routing, layout, shared);
  } else if (!routing.ids_are_ready) {
    wait_for_previous_kernel();
  }
  __syncthreads();
  scheduler.listed = groups.tiles;
  scheduler.items = ptx::uniform(*groups.tile_count) * scheduler.clusters_n;

  const int consumer = ptx::uniform(threadIdx.y / 4);
  if (consumer == kConsumers) {
    if constexpr (kMovesRegisters) ptx::give_up_registers<kProducerRegisters>();
    OwnProducer(pipeline, p, routing, groups.slots).run(scheduler);
    wait_for_previous_kernel();
    if (!layout.is_combined) fill_unrouted(p, routing, producer_warps(CtaSize));
  } else {
    if constexpr (kMovesRegisters) ptx::take_registers<kConsumerRegisters>();
    // In this order, so that the next kernel may read at once whatever this one had to wait for.
    wait_for_previous_kernel();
    trigger_next_kernel(pdl);
    consume<Format, kWidths, kConsumers>(pipeline, p, scheduler, groups.slots, consumer);
  }
  flush_writes(pdl);
}

}  // namespace jax_nvfp4::experts
