// How the warpgroup kernel's pipelines are filled. TMA loads the weights, and usually the activations. For
// very few rows the kernel makes the activations itself, which saves a launch.
#pragma once

#include "device/pdl.cuh"
#include "matmul/hopper/warpgroup_pipeline.cuh"
#include "rowwise/norm.cuh"
#include "rowwise/terms.cuh"

namespace jax_nvfp4::warpgroup {

// Where TMA's 128-byte swizzle would have put a byte of a box's row.
__device__ __forceinline__ uint32_t swizzled(uint32_t box, int row, int byte) {
  return box + 128 * row + (byte ^ row % 8 * 16);
}

// A producer warp.
template <class Pipeline>
struct Producer {
  static constexpr bool kCanMakeTerms = Pipeline::kTileM <= kMostRowsForTerms;

  const Pipeline& pipeline;
  const uint8_t* const first_block;  // of the CTA, at the start of K
  const bool starts_early;
  const Layout& layout = pipeline.layout;
  const MatmulParams& p = pipeline.p;

  __device__ __forceinline__ void run(const CUtensorMap* x) const {
    const bool makes_terms = kCanMakeTerms && p.source == ActivationSource::kSplitIntoTerms;
    const bool copies = !kCanMakeTerms || p.source == ActivationSource::kCopied;
    const int copied_bytes = copies ? pipeline.scheduler.rows_per_tile * kChunkRowBytes : 0;

    // Initialize the `full` mbarriers, and start the first weights at once: a small call is mostly the wait
    // for them. Two chunks go before any activations, or a whole ring's worth if those are not ready anyway.
    const int prefetched = min(copies && !starts_early ? 2 : layout.stages, pipeline.chunks);
    const bool is_leader = ptx::elect_one();
    if (is_leader && pipeline.rank == 0) {
      if (copies) ptx::prefetch_tensor_map(x);
#pragma unroll 1
      for (int stage = 0; stage < layout.stages; ++stage) {
        ptx::mbarrier_init(pipeline.full(stage), makes_terms ? 2 : 1);  // the terms arrive by themselves
        if (stage < prefetched) {
          ptx::fence_mbarrier_init();
          load_weights(stage, stage, copied_bytes);
        }
      }
      ptx::fence_mbarrier_init();
    }
    __syncwarp();
    if constexpr (kCanMakeTerms) {
      if (makes_terms) return make_terms(is_leader);
    }
    pipeline.barriers_ready();

    // Loads a chunk. TMA writes zeros past the last input. A box has only `rows_per_tile` rows, so the slot's
    // others keep stale bytes, which reach no other row's sums.
    const int first_row = pipeline.rows().first;
    const auto load = [&](int chunk, int stage) {
      if (chunk >= prefetched) load_weights(chunk, stage, copied_bytes);
#pragma unroll
      for (int half = 0; half < 2 && copies; ++half) {
        const int input = (pipeline.first_chunk() + chunk) * kChunkK + half * kChunkK / 2;
        ptx::tma_load_box(box(stage, half), x, input, first_row, pipeline.full(stage));
      }
    };

    // Fill the ring.
    if (ptx::elect_one()) {
      if (starts_early) wait_for_previous_kernel();
#pragma unroll 1
      for (int chunk = 0; chunk < min(layout.stages, pipeline.chunks); ++chunk) load(chunk, chunk);
    }
    __syncwarp();

    // Keep it full.
    if (pipeline.chunks <= layout.stages) return;
    join_cluster_barrier();
    if (!ptx::elect_one()) return;
#pragma unroll 1
    for (int chunk = layout.stages, stage = 0, parity = 0; chunk < pipeline.chunks; ++chunk) {
      ptx::mbarrier_wait(pipeline.empty(stage), parity);
      load(chunk, stage);
      if (++stage == layout.stages) {
        stage = 0;
        parity ^= 1;
      }
    }
  }

  // Before a producer first waits for the consumers. It needs nothing of the other CTAs, but under
  // compute-sanitizer no warp passes the cluster's barrier until every warp has waited there or exited.
  __device__ void join_cluster_barrier() const {
    if (pipeline.is_clustered()) ptx::cluster_wait();
  }

  __device__ uint32_t box(int stage, int half) const {
    return pipeline.activations + stage * Pipeline::kSlotBytes + half * Pipeline::kBoxBytes;
  }

  // It also announces the stage's `activation_bytes`, which follow.
  __device__ __forceinline__ void load_weights(int chunk, int stage, int activation_bytes) const {
    constexpr int kBlockBytes = Pipeline::kBlockBytes;
    const uint8_t* from = first_block + uint64_t{uint32_t(pipeline.first_chunk() + chunk)} * kBlockBytes;
    const uint32_t to = pipeline.weights + stage * layout.weight_stage_bytes;
    const uint64_t policy = ptx::cache_policy(/*once=*/pipeline.scheduler.row_tiles == 1);
    ptx::mbarrier_arrive_expect(pipeline.full(stage), activation_bytes + pipeline.tile.strips * kBlockBytes);
#pragma unroll 1
    for (int block = 0; block < pipeline.tile.strips; ++block) {
      ptx::tma_load_bytes(to + block * kBlockBytes, from, kBlockBytes, pipeline.full(stage), policy);
      from += uint64_t{uint32_t(layout.chunks)} * kBlockBytes;
    }
  }

  // Writes each row of `x` as two rows of terms, with four inputs for each lane. The pipeline's producers
  // take turns by chunk. They are no more than the stages, so none gets two phases ahead of an mbarrier.
  __device__ __forceinline__ void make_terms(bool is_leader) const {
    constexpr int kMostRows = Pipeline::kTileM / 2;
    const int rows = pipeline.scheduler.m / 2, lane = pipeline.lane;
    uint4 inputs[kMostRows];
    const auto fetch = [&](int chunk) {
      const int k = (pipeline.first_chunk() + chunk) * kChunkK + 4 * lane;
#pragma unroll
      for (int row = 0; row < kMostRows; ++row) {
        inputs[row] = {};
        if (row < rows && k < p.k && chunk < pipeline.chunks)
          inputs[row] = fetch_four(p.x, int64_t{row} * p.k + k);
      }
    };
    if (starts_early) wait_for_previous_kernel();
    fetch(pipeline.rank);
    pipeline.barriers_ready();

    int stage = pipeline.rank, parity = 1;
#pragma unroll 1
    for (int chunk = pipeline.rank; chunk < pipeline.chunks; chunk += layout.producers) {
      if (chunk >= layout.stages) {
        if (chunk - layout.producers < layout.stages) join_cluster_barrier();
        ptx::mbarrier_wait(pipeline.empty(stage), parity);
        if (is_leader) load_weights(chunk, stage, 0);
      }
      const auto place = [&](int row) {
        return &ptx::shared_as<uint2>(swizzled(box(stage, pipeline.lane / 16), row, pipeline.lane % 16 * 8));
      };
#pragma unroll
      for (int row = 0; row < kMostRows; ++row) {
        if (row >= rows) break;
        split_four(widen_four(inputs[row], p.x.dtype), place(2 * row), place(2 * row + 1));
      }
      ptx::fence_proxy_async();
      __syncwarp();
      if (is_leader) ptx::mbarrier_arrive(pipeline.full(stage));

      fetch(chunk + layout.producers);
      stage += layout.producers;
      if (stage >= layout.stages) {
        stage -= layout.stages;
        parity ^= 1;
      }
    }
  }
};

// RMSNorm of a single row. All consumers call this while they wait for their first weights, and between them
// fill every slot of every pipeline.
template <class Pipeline>
__device__ __forceinline__ void normalize_activations(const Pipeline& pipeline) {
  const Layout& layout = pipeline.layout;
  // A feature goes to the pipeline whose segment has it, if that is one of this CTA's.
  const auto destination = [&](int feature) {
    uint4* to = nullptr;
#pragma unroll 1
    for (int other = 0; other < layout.pipelines.value; ++other) {
      const int segment = pipeline.segment_of(other);
      const int in_segment = feature - layout.segment_chunks.first(segment) * kChunkK;
      if (in_segment < 0 || in_segment >= layout.segment_chunks.size(segment) * kChunkK) continue;
      const uint32_t box =
          pipeline.shared + other * layout.pipeline_bytes + in_segment / 64 * Pipeline::kBoxBytes;
      to = &ptx::shared_as<uint4>(swizzled(box, 0, in_segment % 64 * 2));
    }
    return to;
  };
  const MatmulParams& p = pipeline.p;
  float* const piece_sums = &ptx::shared_as<float>(pipeline.barriers + pipeline.offset_to(0) + kBarrierBytes);
  normalize_row(p.x, p.norm, p.k, piece_sums, pipeline.warp, pipeline.consumer_threads() / 32, destination,
                WholeCta{}, [&] { pipeline.sync_consumers(); });
  ptx::fence_proxy_async();
  pipeline.sync_consumers();
}

}  // namespace jax_nvfp4::warpgroup
