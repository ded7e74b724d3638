// The warpgroup kernel's shared memory, and the producer warps that fill it.
//
// A CTA has a *part* for each segment of K that it computes. Parts share nothing until they add up their
// sums:
//
//   part:   activations [slots] | weights [stages][teams] | inbox | barriers
//
// There is a slot for each stage; or, where the kernel normalizes the activations, for each chunk of the
// segment.
#pragma once

#include "divisor.h"
#include "matmul/heads.cuh"
#include "matmul/norm.cuh"
#include "matmul/terms.cuh"
#include "plan.h"
#include "ptx.cuh"

namespace jax_nvfp4 {

struct WarpgroupWork {
  Runs segment_chunks, group_blocks;
  Divisor segments, parts;
  Divisor splitters, cluster;  // CTAs with the same outputs; and with the same head, for `fused_qkv`
  int head_blocks;
  int chunks, stages, slots;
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

  const int group = work.splitters.quotient(blockIdx.x), splitter = work.splitters.remainder(blockIdx.x);
  // The longer segments come first, and so are spread over the cluster.
  const int segment = part * work.splitters.value + splitter, chunks = work.segment_chunks.size(segment);
  const int first_block = work.group_blocks.first(group), blocks = work.group_blocks.size(group);
  const Columns columns{p, int(blockIdx.y)};

  const uint32_t activations = shared + part * work.part_bytes;
  const uint32_t weights = activations + work.slots * kActivationBytes;
  const uint32_t inbox = weights + work.stages * work.weight_stage_bytes;
  const uint32_t barriers = inbox + work.inbox_bytes;

  __device__ uint32_t filled(int stage) const { return barriers + 8 * stage; }
  __device__ uint32_t drained(int stage) const { return barriers + 8 * (kMaxStages + stage); }
  __device__ uint32_t delivered() const { return barriers + 8 * 2 * kMaxStages; }

  // A consumer's place in the ring, for `consume`. A chunk comes and goes whole.
  struct Cursor {
    const Ring& ring;
    int stage = 0, slot = 0, previous = 0, parity = 0;

    __device__ void wait(int half) const {
      if (half == 0) ptx::barrier_wait(ring.filled(stage), parity);
    }
    __device__ uint32_t tile() const {
      return ring.weights + (4 * ring.team + ring.warp % 4) * TileBytes +
             stage * ring.work.weight_stage_bytes;
    }
    __device__ uint32_t activations(int half) const {
      return (ring.activations & 0x3FFFF) / 16 +
             (Width == kWidestNorm ? slot : stage) * (kActivationBytes / 16) + half * (kBoxBytes / 16);
    }
    __device__ void release(int half) const {
      if (half == 0 && ring.lane == 0) ptx::barrier_arrive(ring.drained(previous));
    }
    __device__ void advance() {
      __syncwarp();  // so that one lane may release the chunk for all
      previous = stage;
      if (++stage == ring.work.stages) stage = 0, parity ^= 1;
      if (++slot == ring.work.slots) slot = 0;
    }
  };

  __device__ int consumers() const { return 128 * blocks * work.parts.value; }

  // Every warp calls this once, after setting up the barriers that are its to set up.
  __device__ __forceinline__ void barriers_ready() const {
    ptx::sync_cta();
    if (work.cluster.value > 1) ptx::cluster_arrive();
  }

  // `from` is the first chunk of the CTA's first block.
  __device__ __forceinline__ void produce(const CUtensorMap* x, const uint8_t* from) const {
    const bool splits = Width <= kWidestSplit && p.source == Source::kSplit;
    const bool copies = Width > kWidestSplit || p.source == Source::kCopied;
    const int copied_bytes = copies ? p.span * kChunkRowBytes : 0;
    // A small call is mostly the wait for its first weights, so two chunks of them go first. Nor need weights
    // wait for activations that are not ready.
    const int early = min(copies && !p.early ? 2 : work.stages, chunks);
    const bool leader = ptx::elect_one();
    if (leader && team == 0) {
      if (copies) ptx::prefetch_map(x);
#pragma unroll 1
      for (int stage = 0; stage < work.stages; ++stage) {
        ptx::barrier_init(filled(stage), 1 + splits);
        if (stage < early) ptx::publish_barriers(), copy_weights(from, stage, stage, copied_bytes);
      }
      ptx::publish_barriers();
    }
    __syncwarp();
    if constexpr (Width <= kWidestSplit) {
      if (splits) return split_activations(from, leader);
    }
    barriers_ready();
    if (!leader) return;
    if (p.early) ptx::wait_for_previous_kernel();

#pragma unroll 1
    for (int c = 0, stage = 0, parity = 1; c < chunks; ++c) {
      if (c >= work.stages) ptx::barrier_wait(drained(stage), parity);
      if (c >= early) copy_weights(from, c, stage, copied_bytes);
      // The copy engine writes zeros past the last input. Columns past the span keep stale bytes, which reach
      // no other.
#pragma unroll
      for (int box = 0; box < 2 && copies; ++box) {
        ptx::copy_box(activations + stage * kActivationBytes + box * kBoxBytes, x,
                      (first_chunk() + c) * kChunkK + box * kChunkK / 2, columns.first, filled(stage));
      }
      if (++stage == work.stages) stage = 0, parity ^= 1;
    }
  }

  // For one row. The consumers fill every part's slots while they wait for the first weights.
  __device__ __forceinline__ void normalize_activations() const {
    const auto place_of = [&](int k) {
      uint4* to = nullptr;
#pragma unroll 1
      for (int other = 0; other < work.parts.value; ++other) {
        const int own = other * work.splitters.value + splitter,
                  at = k - work.segment_chunks.first(own) * kChunkK;
        if (at < 0 || at >= work.segment_chunks.size(own) * kChunkK) continue;
        to = reinterpret_cast<uint4*>(
            place(shared + other * work.part_bytes + at / 64 * kBoxBytes, 0, at % 64 * 2));
      }
      return to;
    };
    const auto sync = [&] { ptx::sync_threads(consumers()); };
    float* const sums =
        reinterpret_cast<float*>(ptx::shared_pointer(barriers - part * work.part_bytes + kBarrierBytes));
    normalize_row<2>(p.x, p.norm, p.k, sums, warp, consumers() / 32, place_of, sync);
    ptx::publish_to_async();
    sync();
  }

 private:
  __device__ int first_chunk() const { return work.segment_chunks.first(segment); }

  // Where the copy engine would have put a byte of a column.
  static __device__ uint8_t* place(uint32_t box, int column, int byte) {
    return ptx::shared_pointer(box + 128 * column + (byte ^ column % 8 * 16));
  }

  __device__ __forceinline__ void copy_weights(const uint8_t* from, int c, int stage, int other_bytes) const {
    from += uint64_t{uint32_t(first_chunk() + c)} * kBlockBytes;
    const uint64_t policy = ptx::cache_policy(gridDim.y == 1);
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
  __device__ __forceinline__ void split_activations(const uint8_t* from, bool leader) const {
    constexpr int kRows = Width / 2;
    const int rows = p.columns / 2;
    uint4 inputs[kRows];
    const auto fetch = [&](int c) {
      const int k = (first_chunk() + c) * kChunkK + 4 * lane;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        inputs[row] = {};
        if (row < rows && k < p.k && c < chunks) inputs[row] = fetch_four(p.x, int64_t{row} * p.k + k);
      }
    };
    if (p.early) ptx::wait_for_previous_kernel();
    fetch(team);
    barriers_ready();

#pragma unroll 1
    for (int c = team, stage = team, parity = 1; c < chunks; c += work.producers) {
      if (c >= work.stages) {
        ptx::barrier_wait(drained(stage), parity);
        if (leader) copy_weights(from, c, stage, 0);
      }
      const uint32_t box = activations + stage * kActivationBytes + lane / 16 * kBoxBytes;
      const auto at = [&](int column) { return reinterpret_cast<uint2*>(place(box, column, lane % 16 * 8)); };
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row >= rows) break;
        split_four(widen_four(inputs[row], p.x.dtype), at(2 * row), at(2 * row + 1));
      }
      ptx::publish_to_async();
      __syncwarp();
      if (leader) ptx::barrier_arrive(filled(stage));
      fetch(c + work.producers);
      if ((stage += work.producers) >= work.stages) stage -= work.stages, parity ^= 1;
    }
  }
};

}  // namespace jax_nvfp4
