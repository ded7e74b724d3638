// The warpgroup kernel's shared memory, and the producer warps that fill it.
//
// A CTA has a *part* for each segment of K that it computes. Parts share nothing until they add up their
// sums:
//
//   part:   activations [stages] | weights [stages][teams] | inbox | barriers
#pragma once

#include "matmul/terms.cuh"
#include "plan.h"
#include "ptx.cuh"

namespace jax_nvfp4 {

// Divides numbers below 2^12 by a multiplication.
struct Divisor {
  int value, inverse;

  static constexpr Divisor of(int value) { return {value, ceil_div(1 << 16, value)}; }
  constexpr int quotient(int number) const { return number * inverse >> 16; }
  constexpr int remainder(int number) const { return number - quotient(number) * value; }
};

struct WarpgroupWork {
  Runs segment_chunks, group_blocks;
  Divisor segments, parts, cluster;
  int chunks, stages;
  int first_producer, producers;  // the warp, and how many each part has
  int weight_stage_bytes, inbox_bytes, part_bytes;
};

template <int TileBytes, int Width>
struct Ring {
  static constexpr int kBlockBytes = kTilesPerBlock * TileBytes;
  static constexpr int kActivationBytes = Width * kChunkRowBytes;
  static constexpr int kBoxBytes = kActivationBytes / 2;  // the swizzle spans 64 inputs
  static_assert(kBoxBytes % kSwizzleBytes == 0);

  const Params& p;
  const WarpgroupWork& work;
  const uint32_t shared;

  const uint32_t lane = threadIdx.x % 32, warp = ptx::uniform(threadIdx.x / 32);
  const bool produces = warp >= work.first_producer;
  const int unit = produces ? warp - work.first_producer : warp / 4;
  const int part = work.parts.remainder(unit);
  const int team = work.parts.quotient(unit);  // or which of the part's producers this is

  // The longer segments come first, and so are spread over the cluster.
  const int segment = part * work.cluster.value + ptx::rank_in_cluster(),
            chunks = work.segment_chunks.size(segment);
  const int first_block = work.group_blocks.first(ptx::cluster_index());
  const int blocks = work.group_blocks.size(ptx::cluster_index());
  const int first_column = blockIdx.y * Width;

  const uint32_t activations = shared + part * work.part_bytes;
  const uint32_t weights = activations + work.stages * kActivationBytes;
  const uint32_t inbox = weights + work.stages * work.weight_stage_bytes;
  const uint32_t barriers = inbox + work.inbox_bytes;

  __device__ uint32_t filled(int stage) const { return barriers + 8 * stage; }
  __device__ uint32_t drained(int stage) const { return barriers + 8 * (kMaxStages + stage); }
  __device__ uint32_t delivered() const { return barriers + 8 * 2 * kMaxStages; }

  // Every warp calls this once, after setting up the barriers that are its to set up.
  __device__ __forceinline__ void barriers_ready() const {
    ptx::sync_cta();
    if (work.cluster.value > 1) ptx::cluster_arrive();
  }

  __device__ __forceinline__ void produce(const CUtensorMap* x) const {
    const bool splits =
        Width <= kWidestSplit && p.source != Source::kReady && p.source != Source::kPreviousKernel;
    // A small call is mostly the wait for its first weights, so they go first. Nor need weights wait for
    // activations that are not ready.
    const int early = p.source == Source::kReady ? 1 : min(work.stages, chunks);
    const bool leader = ptx::elect_one();
    if (leader && team == 0) {
      if (!splits) ptx::prefetch_map(x);
#pragma unroll 1
      for (int stage = 0; stage < work.stages; ++stage) {
        ptx::barrier_init(filled(stage), 1 + splits);
        if (stage < early) ptx::publish_barriers(), copy_weights(stage, stage, splits ? 0 : kActivationBytes);
      }
      ptx::publish_barriers();
    }
    __syncwarp();
    if constexpr (Width <= kWidestSplit) {
      if (splits) return split_activations(leader);
    }
    barriers_ready();
    if (!leader) return;
    if (p.source == Source::kPreviousKernel) ptx::wait_for_previous_kernel();

#pragma unroll 1
    for (int c = 0, stage = 0, parity = 1; c < chunks; ++c) {
      if (c >= work.stages) ptx::barrier_wait(drained(stage), parity);
      if (c >= early) copy_weights(c, stage, kActivationBytes);
#pragma unroll
      for (int box = 0; box < 2;
           ++box) {  // the copy engine writes zeros past the last input and the last row
        ptx::copy_box(activations + stage * kActivationBytes + box * kBoxBytes, x,
                      (first_chunk() + c) * kChunkK + box * kChunkK / 2, first_column, filled(stage));
      }
      if (++stage == work.stages) stage = 0, parity ^= 1;
    }
  }

 private:
  __device__ int first_chunk() const { return work.segment_chunks.first(segment); }

  __device__ __forceinline__ void copy_weights(int c, int stage, int other_bytes) const {
    const uint8_t* from =
        p.weights + uint64_t{uint32_t(first_block * work.chunks + first_chunk() + c)} * kBlockBytes;
    const uint64_t policy = ptx::evict_first();
    ptx::barrier_expect(filled(stage), other_bytes + blocks * kBlockBytes);
#pragma unroll 1
    for (int b = 0; b < blocks; ++b, from += uint64_t{uint32_t(work.chunks)} * kBlockBytes) {
      ptx::copy_bulk(weights + stage * work.weight_stage_bytes + b * kBlockBytes, from, kBlockBytes,
                     filled(stage), policy);
    }
  }

  // Writes each row as two columns of terms, which saves a launch. The part's producers take turns by chunk,
  // and are no more than the stages, so that none gets two phases ahead of a barrier. Columns that do not
  // exist keep stale bytes, which reach no other column.
  __device__ __forceinline__ void split_activations(bool leader) const {
    constexpr int kRows = Width / 2;
    const int rows = p.columns / 2;
    uint4 inputs[kRows];
    const auto fetch = [&](int c) {
      const int k = (first_chunk() + c) * kChunkK + 4 * lane;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        inputs[row] = {};
        if (row < rows && k < p.k && c < chunks)
          inputs[row] = load_four(p.x, p.source, int64_t{row} * p.k + k);
      }
    };
    fetch(team);
    barriers_ready();

#pragma unroll 1
    for (int c = team, stage = team, parity = 1; c < chunks; c += work.producers) {
      if (c >= work.stages) {
        ptx::barrier_wait(drained(stage), parity);
        if (leader) copy_weights(c, stage, 0);
      }
      uint8_t* const box =
          ptx::shared_pointer(activations + stage * kActivationBytes + lane / 16 * kBoxBytes);
      const auto at = [&](int column) {
        return reinterpret_cast<uint2*>(box + 128 * column + (lane % 16 * 8 ^ column % 8 * 16));
      };
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row >= rows) break;
        split_four(inputs[row], p.source, at(2 * row), at(2 * row + 1));
      }
      ptx::publish_to_tensor_cores();
      __syncwarp();
      if (leader) ptx::barrier_arrive(filled(stage));
      fetch(c + work.producers);
      if ((stage += work.producers) >= work.stages) stage -= work.stages, parity ^= 1;
    }
  }
};

}  // namespace jax_nvfp4
