// The `wgmma` kernel, for sm_90a.
//
//   cluster:   CTA 0: segment 0 | CTA 1: segment 1 | ...          all with the same outputs
//   CTA:       a producer warp copies each chunk's activations, and the blocks of weights, into a ring;
//              each warpgroup decodes its own blocks into registers and multiplies them by the activations
//
// At the end, every fragment has an owner among the cluster's CTAs, to which the others send their sums.
#pragma once

#include "matmul/epilogue.cuh"
#include "mma.cuh"
#include "ptx.cuh"

namespace jax_nvfp4 {

struct WarpgroupWork {
  Runs segment_chunks, group_blocks;
  int chunks, segments, stages, producer_warp;
  int segments_inverse;  // 2^16 / segments, rounded up: divides small numbers
  int weight_stage_bytes, inbox_bytes;
};

template <class Format, int Width, int Tiles>
class WarpgroupCta {
  static constexpr int kTileBytes = Format::Tile::kBytes, kBlockBytes = kTilesPerBlock * kTileBytes;
  static constexpr int kActivationBytes = Width * kChunkRowBytes;
  static constexpr int kBoxBytes = kActivationBytes / 2;  // the swizzle spans 64 inputs
  static constexpr int kFragments = Width / 8;
  // MMA steps per commit. Two such batches of decoded weights are live at once.
  static constexpr int kBatch = Tiles * Format::kTerms == 1                 ? 4
                                : Tiles * Format::kTerms == 2 || Width < 64 ? 2
                                                                            : 1;
  // MMA steps per load of packed weights: half a tile where registers are short.
  static constexpr int kLoadSteps = Tiles * kTileBytes > 2048 ? kSteps / 2 : kSteps;
  static_assert(kBoxBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");
  static_assert(kSteps / kBatch % 2 == 0, "batches alternate between two sets of registers");

  const Params& p;
  const WarpgroupWork& work;
  const uint32_t activations;  // [stages], then the weights [stages], the inbox and the barriers
  const uint32_t weights = activations + work.stages * kActivationBytes;
  const uint32_t inbox = weights + work.stages * work.weight_stage_bytes;
  const uint32_t barriers = inbox + work.inbox_bytes;

  const uint32_t lane = threadIdx.x % 32, warp = ptx::uniform(threadIdx.x / 32);
  const int segment = ptx::rank_in_cluster(), chunks = work.segment_chunks.size(segment);
  const int first_block = work.group_blocks.first(ptx::cluster_index());
  const int blocks = work.group_blocks.size(ptx::cluster_index());
  const int consumer_warps = 4 * ceil_div(blocks, Tiles);
  const int first_column = blockIdx.y * Width;

  __device__ uint32_t filled(int stage) const { return barriers + 8 * stage; }
  __device__ uint32_t drained(int stage) const { return barriers + 8 * (kMaxStages + stage); }
  __device__ uint32_t delivered() const { return barriers + 8 * 2 * kMaxStages; }
  __device__ int per_segment(int count) const { return count * work.segments_inverse >> 16; }

 public:
  __device__ WarpgroupCta(const Params& p, const WarpgroupWork& work, const void* shared)
      : p(p), work(work), activations(ptx::uniform(ptx::shared_address(shared))) {}

  __device__ __forceinline__ void run(const CUtensorMap* x) {
    if (warp == work.producer_warp) return produce(x);
    const int n = (first_block + warp / 4 * Tiles) * kBlockN + warp % 4 * kTileN + lane / 4 * 2;
    Outputs outputs[Tiles];
#pragma unroll
    for (int t = 0; t < Tiles; ++t) outputs[t].fetch(p, n + t * kBlockN);
    if (warp == 0 && ptx::elect_one()) {
#pragma unroll 1
      for (int stage = 0; stage < work.stages; ++stage) ptx::barrier_init(drained(stage), consumer_warps);
      if (work.segments > 1) {
        const int owned = per_segment(consumer_warps * Tiles * kFragments - segment + work.segments - 1);
        ptx::barrier_init(delivered(), 1);
        ptx::barrier_expect(delivered(), owned * work.segments * kFragmentBytes);
      }
      ptx::publish_barriers();
    }
    barriers_ready();
    if (warp >= consumer_warps) return;
    float4 sums[Tiles][kFragments] = {};
    consume(sums);
    finish(sums, outputs, n);
  }

 private:
  __device__ __forceinline__ void barriers_ready() const {
    ptx::sync_cta();
    if (work.segments > 1) ptx::cluster_arrive();
  }

  __device__ __forceinline__ void produce(const CUtensorMap* x) const {
    const int first_chunk = work.segment_chunks.first(segment);
    const uint8_t* const from =
        p.weights + uint64_t{uint32_t(first_block * work.chunks + first_chunk)} * kBlockBytes;
    const uint64_t policy = ptx::evict_first();
    const auto copy_weights = [&](int c, int stage) {
      ptx::barrier_expect(filled(stage), kActivationBytes + blocks * kBlockBytes);
#pragma unroll 1
      for (int b = 0; b < blocks; ++b) {
        ptx::copy_bulk(weights + stage * work.weight_stage_bytes + b * kBlockBytes,
                       from + uint64_t{uint32_t(b * work.chunks + c)} * kBlockBytes, kBlockBytes,
                       filled(stage), policy);
      }
    };

    // A small call is mostly the wait for its first weights, so they go first. Nor need weights wait for the
    // kernel that writes paired activations.
    const int early = p.paired ? min(work.stages, chunks) : 1;
    const bool leader = ptx::elect_one();
    if (leader) {
      ptx::prefetch_map(x);
#pragma unroll 1
      for (int stage = 0; stage < work.stages; ++stage) {
        ptx::barrier_init(filled(stage), 1);
        if (stage < early) ptx::publish_barriers(), copy_weights(stage, stage);
      }
      ptx::publish_barriers();
    }
    __syncwarp();
    barriers_ready();
    if (!leader) return;
    if (p.paired) ptx::wait_for_previous_kernel();

#pragma unroll 1
    for (int c = 0, stage = 0, parity = 1; c < chunks; ++c) {
      if (c >= work.stages) ptx::barrier_wait(drained(stage), parity);
      if (c >= early) copy_weights(c, stage);
#pragma unroll
      for (int box = 0; box < 2;
           ++box) {  // the copy engine writes zeros past the last input and the last row
        ptx::copy_box(activations + stage * kActivationBytes + box * kBoxBytes, x,
                      (first_chunk + c) * kChunkK + box * kChunkK / 2, first_column, filled(stage));
      }
      if (++stage == work.stages) stage = 0, parity ^= 1;
    }
  }

  // A warpgroup's last block may not exist. It then multiplies stale bytes, and `finish` drops the result.
  __device__ __forceinline__ void consume(float4 (&sums)[Tiles][kFragments]) const {
    const uint32_t own = weights + warp / 4 * Tiles * kBlockBytes + warp % 4 * kTileBytes;
    const uint32_t activations16 = (activations & 0x3FFFF) / 16;
    uint32_t a[2][kBatch][Tiles][Format::kTerms][4];
#pragma unroll
    for (int t = 0; t < Tiles; ++t) ptx::pin(sums[t]);

#pragma unroll 1
    for (int c = 0, stage = 0, previous = 0, parity = 0; c < chunks; ++c) {
      ptx::barrier_wait(filled(stage), parity);
      typename Format::Tile packed[Tiles];
#pragma unroll
      for (int first = 0; first < kSteps; first += kBatch) {
        auto& batch = a[first / kBatch % 2];
#pragma unroll
        for (int t = 0; t < Tiles; ++t) {
          if (first % kLoadSteps == 0)
            packed[t].load(ptx::shared_pointer(own + stage * work.weight_stage_bytes + t * kBlockBytes),
                           lane);
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            Format::decode(packed[t], first + i, batch[i][t]);
#pragma unroll
            for (auto& term : batch[i][t]) ptx::pin(term);
          }
        }
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int step = first + i, offset = step / 4 * kBoxBytes + step % 4 * 32;
          const uint64_t b =
              ptx::swizzled_rows(activations16 + stage * (kActivationBytes / 16) + offset / 16);
#pragma unroll
          for (int j = 0; j < Tiles * Format::kTerms; ++j) {
            ptx::wgmma<typename Format::Type>(sums[j % Tiles], batch[i][j % Tiles][j / Tiles], b);
          }
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();  // frees the other batch's registers and, at a chunk's start, the stage before
        if (first == 0 && c > 0 && lane == 0) ptx::barrier_arrive(drained(previous));
      }
      previous = stage;
      if (++stage == work.stages) stage = 0, parity ^= 1;
    }
    ptx::wgmma_wait<0>();
#pragma unroll
    for (int t = 0; t < Tiles; ++t) ptx::pin(sums[t]);
  }

  __device__ __forceinline__ void finish(const float4 (&sums)[Tiles][kFragments], Outputs (&outputs)[Tiles],
                                         int n) const {
    const int column = first_column + lane % 4 * 2;
    const auto exists = [&](int t) { return t == 0 || warp / 4 * Tiles + t < blocks; };
#pragma unroll
    for (int t = 0; t < Tiles; ++t) outputs[t].widen(p);
    if (work.segments == 1) {
      const auto store_all = [&](bool words) {
#pragma unroll
        for (int i = 0; i < Tiles * kFragments; ++i) {
          const int t = i / kFragments, f = i % kFragments;
          outputs[t].store(p, exists(t) ? n + t * kBlockN : p.n, column + 8 * f, sums[t][f], Format::kLift,
                           words);
        }
      };
      return stores_words(p) ? store_all(true) : store_all(false);  // so that the usual case has no branches
    }

    // Fragment i belongs to CTA i % segments, whose inbox is [i / segments][segment][lane].
    const int first = warp * Tiles * kFragments;
    ptx::cluster_wait();  // every CTA has set up its barrier
#pragma unroll
    for (int i = 0; i < Tiles * kFragments; ++i) {
      const int slot = per_segment(first + i) * work.segments;
      ptx::send(first + i - slot, inbox + (slot + segment) * kFragmentBytes + 16 * lane,
                sums[i / kFragments][i % kFragments], delivered());
    }
    ptx::barrier_wait(delivered(), 0);
#pragma unroll 1
    for (int slot = per_segment(first - segment + work.segments - 1) * work.segments;
         slot + segment < first + Tiles * kFragments; slot += work.segments) {
      const int i = slot + segment - first, t = i / kFragments;
      const float4 total = add_segments(ptx::shared_pointer(inbox + slot * kFragmentBytes + 16 * lane),
                                        kFragmentBytes, work.segments);
      const Outputs own = t == 0 ? outputs[0] : outputs[Tiles - 1];
      static_assert(Tiles <= 2);
      if (exists(t))
        own.store(p, n + t * kBlockN, column + i % kFragments * 8, total, Format::kLift, stores_words(p));
    }
  }
};

// Launched with a grid of (groups * segments, column blocks), in clusters of `segments`.
template <class Format, int Width, int Tiles>
__global__ void __launch_bounds__(128 * max_warpgroups(Tiles) + 32, 1)
    warpgroup_kernel(const __grid_constant__ Params p, const __grid_constant__ WarpgroupWork work,
                     const __grid_constant__ CUtensorMap x) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t shared[];
  WarpgroupCta<Format, Width, Tiles>(p, work, shared).run(&x);
#else
  __trap();  // the plan picks this kernel only where the sm_90a code is loaded
#endif
}

}  // namespace jax_nvfp4
