// The warpgroup kernel's split-K reduction, which ends in the epilogue.
//
// After the main loop every segment has partial sums for the whole tile. The tile is dealt out among
// *owners*. Everyone writes each partial sum into its owner's reduction buffer, through distributed shared
// memory in a cluster. An owner then adds up the segments in order, and finishes its share.
//
// Where registers allow, a reduction's addresses are `prepare`d before the main loop. Otherwise `finish`
// works each out when it is needed.
#pragma once

#include "matmul/heads.cuh"
#include "matmul/hopper/warpgroup_pipeline.cuh"
#include "matmul/store.cuh"

namespace jax_nvfp4::warpgroup {

// A place in the reduction buffer of this CTA, or of another in its cluster.
struct ReductionSlot {
  uint32_t address, barrier;

  ReductionSlot() = default;
  __device__ __forceinline__ ReductionSlot(bool clustered, int cta, uint32_t local_address,
                                           uint32_t local_barrier)
      : address(clustered ? ptx::map_to_cta(cta, local_address) : local_address),
        barrier(ptx::map_to_cta(cta, local_barrier)) {
    ptx::pin(address);
    ptx::pin(barrier);
  }

  __device__ __forceinline__ void write(bool clustered, FragC sums) const {
    if (clustered) {
      ptx::store_async(address, sums, barrier);
    } else {
      ptx::shared_as<FragC>(address) = sums;
    }
  }
};

// Until all that is written to this owner has arrived.
template <class Pipeline>
__device__ __forceinline__ void wait_for_sums(const Pipeline& pipeline, uint32_t barrier) {
  if (pipeline.is_clustered()) {
    ptx::mbarrier_wait(barrier, 0);
  } else {
    pipeline.sync_consumers();
  }
}

// For `matmul`. The tile's fragments are numbered by warp, and then along M. Fragment i is owned by the
// pipeline that has segment i % segments, and there by the same warp that computes it.
//
// An owner's buffer is [i / segments][segment][lane]. As i - owner is i rounded down to a multiple of
// `segments`, a segment's sums for fragment i are the (i - owner + segment)th in it.
template <class Pipeline, int Fragments>
class FragmentReduction {
 public:
  // How many partial fragments this pipeline receives: one from each segment, for every fragment it owns.
  static __device__ int incoming_fragments(const Pipeline& pipeline) {
    const Divisor segments = pipeline.layout.segments;
    const int fragments = kTilesPerBlock * pipeline.tile.strips * Fragments;
    return segments.quotient(fragments - pipeline.segment + segments.value - 1) * segments.value;
  }

  // `output` is the lane's first.
  __device__ __forceinline__ FragmentReduction(const Pipeline& pipeline, const NoHeads&, float rescale,
                                               int output)
      : pipeline_(pipeline), rescale_(rescale), output_(output), first_(pipeline.tile_in_cta() * Fragments) {}

  __device__ __forceinline__ void prepare() {
    prepare_epilogue();
    prepare_first_owned();
    prepare_slots();
  }

  template <bool Prepared>
  __device__ __forceinline__ void finish(const FragC (&sums)[Fragments]) {
    const int segments = pipeline_.layout.segments.value;
    if (segments > 1) {
      if constexpr (!Prepared) prepare_slots();
#pragma unroll
      for (int f = 0; f < Fragments; ++f) slots_[f].write(pipeline_.is_clustered(), sums[f]);
    }
    if constexpr (!Prepared) prepare_epilogue();
    if (segments == 1 && Fragments > 1) return store_fragments(pipeline_.p, epilogue_, output_, rows_, sums);

    if constexpr (!Prepared) prepare_first_owned();
    FragC total[] = {sums[0]};
    if (segments > 1) {
      wait_for_sums(pipeline_, pipeline_.sums_arrived());
      if (owned_ >= Fragments) return;
      total[0] = add_segments(owned_sums_, kFragmentBytes, segments);
    }

    // The warp owns every `segments`th of its fragments. The first one's destination is ready.
#pragma unroll 1
    while (true) {
      destination_.store(pipeline_.p, epilogue_, total);
      owned_ += segments;
      if (Fragments <= 2 || owned_ >= Fragments) return;
      owned_sums_ += segments * kFragmentBytes;
      destination_ = destination(owned_);
      total[0] = add_segments(owned_sums_, kFragmentBytes, segments);
    }
  }

 private:
  __device__ __forceinline__ void prepare_slots() {
    const Layout& layout = pipeline_.layout;
#pragma unroll
    for (int f = 0; f < Fragments; ++f) {
      // The owner's segment tells its CTA and its pipeline: `Pipeline::segment_of` backwards.
      const int owner = layout.segments.remainder(first_ + f);
      const uint32_t offset = pipeline_.offset_to(layout.cluster_k.quotient(owner));
      slots_[f] = ReductionSlot(pipeline_.is_clustered(), layout.cluster_k.remainder(owner),
                                address(first_ + f - owner + pipeline_.segment) + offset,
                                pipeline_.sums_arrived() + offset);
    }
  }

  __device__ __forceinline__ void prepare_epilogue() {
    rows_ = pipeline_.rows();
    epilogue_ = Epilogue::load(pipeline_.p, rescale_, rows_.weight, output_);
  }

  // It is the least f with (first_ + f) % segments == segment. A multiple of `segments` keeps the number
  // positive.
  __device__ __forceinline__ void prepare_first_owned() {
    const Divisor segments = pipeline_.layout.segments;
    constexpr int kMostInTile = kTilesPerBlock * most_consumers(8) * Fragments;
    owned_ = segments.remainder(pipeline_.segment + kMostInTile * segments.value - first_);
    owned_sums_ = address(first_ + owned_ - pipeline_.segment);
    destination_ = destination(owned_);
    ptx::pin(owned_);
    ptx::pin(owned_sums_);
  }

  // Of the lane's share of the `i`th fragment in this pipeline's buffer.
  __device__ uint32_t address(int i) const {
    return pipeline_.reduction + i * kFragmentBytes + 16 * pipeline_.lane;
  }

  __device__ __forceinline__ Destination<1> destination(int fragment) const {
    return {pipeline_.p, output_, rows_.first + 8 * fragment + lane_row(), rows_.end};
  }

  const Pipeline& pipeline_;
  const float rescale_;
  const int output_;
  const int first_;      // the number of the warp's first fragment
  int owned_;            // which of the warp's own fragments it finishes next
  uint32_t owned_sums_;  // where that one's segments are
  RowTile rows_;
  Epilogue epilogue_;
  Destination<1> destination_;
  ReductionSlot slots_[Fragments];
};

// For `fused_qkv`, where a cluster has one head, whose norm needs all of a row's features in one place. So
// the rows are dealt out: pair i of them is owned by the cluster's CTA i % cluster.
//
// That CTA gets a line (`heads.cuh`) from each segment, in the buffer of the pipeline with the same index as
// the sender's, at [i / cluster][the sender's rank_k]. The first pipeline's mbarrier counts them all.
template <class Pipeline, int Fragments>
class HeadReduction {
 public:
  // A block's share of a line has the bytes of a fragment.
  static __device__ int incoming_fragments(const Pipeline& pipeline) {
    return owned_pairs(pipeline) * pipeline.layout.head_blocks * pipeline.layout.segments.value;
  }

  __device__ __forceinline__ HeadReduction(const Pipeline& pipeline, const Heads& heads, float rescale,
                                           int output)
      : pipeline_(pipeline), heads_(heads), rescale_(rescale), output_(output) {}

  __device__ __forceinline__ void prepare() {
    const Layout& layout = pipeline_.layout;
    const uint32_t in_first_line = pipeline_.reduction + 8 * (output_ & (heads_.head_dim - 1));
#pragma unroll
    for (int f = 0; f < Fragments; ++f) {
      const int pair = 4 * f + pipeline_.lane % 4;
      const int line = layout.cluster.quotient(pair) * layout.cluster_k.value + pipeline_.rank_k;
      slots_[f] = ReductionSlot(pipeline_.is_clustered(), layout.cluster.remainder(pair),
                                in_first_line + line * line_bytes(layout.head_blocks), barrier());
    }
  }

  template <bool Prepared>
  __device__ __forceinline__ void finish(const FragC (&sums)[Fragments]) {
    if constexpr (!Prepared) prepare();
    const Layout& layout = pipeline_.layout;
    const RowTile rows = rows_of(pipeline_);

    // Send the pairs that exist.
#pragma unroll
    for (int f = 0; f < Fragments; ++f) {
      if (rows.first + 8 * f + lane_row() < rows.end) slots_[f].write(pipeline_.is_clustered(), sums[f]);
    }

    // The consumers' threads regroup: each takes one slice of the head, in one of the owned pairs.
    const int slices = 8 * layout.head_blocks, log_slices = __ffs(slices) - 1, pairs = owned_pairs(pipeline_);
    int pair = threadIdx.x >> log_slices;
    if (ptx::uniform(pair) >= pairs) return wait_for_sums(pipeline_, barrier());
    const int head_first_block = pipeline_.tile.first_strip & -layout.head_blocks;
    const SliceOfSums slice(pipeline_.p, heads_, rescale_,
                            8 * head_first_block + (threadIdx.x & (slices - 1)), kBlockN * head_first_block);

    // RoPE's angles and the slots load while the sums are on their way.
    HeadSlice::Row row_operands[2];
    const auto fetch = [&] {
      const int pair_in_tile = pair * layout.cluster.value + rank_in_cluster(pipeline_);
      slice.fetch_pair(row_operands, rows.first + 2 * pair_in_tile, rows.end);
    };
    fetch();
    wait_for_sums(pipeline_, barrier());

    // Whole warps go round, so a lane past the last pair repeats that pair's sums, and stores nothing.
#pragma unroll 1
    while (true) {
      const int line = line_bytes(layout.head_blocks);
      const uint32_t lines =
          pipeline_.reduction + pipeline_.offset_to(0) + min(pair, pairs - 1) * layout.cluster_k.value * line;
      slice.finish_pair(row_operands, layout.segments.value, [&](int segment) {
        return lines + layout.cluster_k.quotient(segment) * layout.pipeline_bytes +
               layout.cluster_k.remainder(segment) * line;
      });
      pair += pipeline_.consumer_threads() >> log_slices;
      if (ptx::uniform(pair) >= pairs) return;
      fetch();
    }
  }

 private:
  // `fused_qkv` never lists its row tiles.
  static __device__ RowTile rows_of(const Pipeline& pipeline) {
    return pipeline.scheduler.dense_rows(pipeline.tile.row_tile);
  }

  static __device__ int rank_in_cluster(const Pipeline& pipeline) {
    return pipeline.layout.cluster.remainder(blockIdx.x);
  }

  static __device__ int owned_pairs(const Pipeline& pipeline) {
    const RowTile rows = rows_of(pipeline);
    const Divisor cluster = pipeline.layout.cluster;
    return cluster.quotient((rows.end - rows.first + 1) / 2 - rank_in_cluster(pipeline) + cluster.value - 1);
  }

  __device__ uint32_t barrier() const { return pipeline_.sums_arrived() + pipeline_.offset_to(0); }

  const Pipeline& pipeline_;
  const Heads& heads_;
  const float rescale_;
  const int output_;
  ReductionSlot slots_[Fragments];
};

}  // namespace jax_nvfp4::warpgroup
