// The `wgmma` kernel, for sm_90a.
//
//                            CTA 0                     CTA 1             a cluster, with the same outputs
//                     part 0       part 1       part 0       part 1
//                    segment 0    segment 2    segment 1    segment 3
//   64 outputs       warpgroup    warpgroup    warpgroup    warpgroup    team 0
//   the next 64      warpgroup    warpgroup    warpgroup    warpgroup    team 1
//                    producer     producer     producer     producer
//
// A producer copies each chunk's activations and weights into its part's ring. A warpgroup decodes its block
// of weights into registers and multiplies it by the activations. At the end, every fragment of sums has an
// owner among the parts, to which the others send theirs.
#pragma once

#include "matmul/epilogue.cuh"
#include "matmul/ring.cuh"
#include "mma.cuh"

namespace jax_nvfp4 {

// A warp's sums over its segment.
template <class Format, int Width>
__device__ __forceinline__ void consume(const Ring<Format::Tile::kBytes, Width>& ring,
                                        float4 (&sums)[Width / 8]) {
  constexpr int kTileBytes = Format::Tile::kBytes, kTerms = Format::kTerms, kFragments = Width / 8;
  constexpr bool kGrouped = Format::kGroupSteps > 0;
  // MMA steps per commit. Two such batches of decoded weights are live at once.
  constexpr int kBatch = (kGrouped ? kTerms * Width <= 16 : kTerms == 1) ? 4 : 2;
  constexpr int kGroupSteps = kGrouped ? Format::kGroupSteps : kBatch, kGroups = kBatch / kGroupSteps;
  // MMA steps per load of packed weights: half a tile where registers are short.
  constexpr int kLoadSteps = kTileBytes > 2048 ? kSteps / 2 : kSteps;
  static_assert(kSteps / kBatch % 2 == 0, "batches alternate between two sets of registers");

  const WarpgroupWork& work = ring.work;
  const uint32_t own = ring.weights + (4 * ring.team + ring.warp % 4) * kTileBytes;
  const uint32_t activations16 = (ring.activations & 0x3FFFF) / 16;
  uint32_t a[2][kBatch][kTerms][4];
  float4 unscaled[kGroups][kTerms][kFragments] = {};  // of the batch in flight, in a grouped format
  float2 factors[kGroups][kTerms] = {};
  const auto scale_groups = [&] {
#pragma unroll
    for (int i = 0; i < kGroups * kTerms; ++i) {
      auto& group = unscaled[i / kTerms][i % kTerms];
      ptx::pin(group);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) add_scaled(sums[f], group[f], factors[i / kTerms][i % kTerms]);
    }
    ptx::pin(sums);
  };
  ptx::pin(sums);

#pragma unroll 1
  for (int c = 0, stage = 0, previous = 0, parity = 0; c < ring.chunks; ++c) {
    ptx::barrier_wait(ring.filled(stage), parity);
    typename Format::Tile packed;
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatch) {
      auto& batch = a[first / kBatch % 2];
      if (first % kLoadSteps == 0)
        packed.load(ptx::shared_pointer(own + stage * work.weight_stage_bytes), ring.lane);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        Format::decode(packed, first + i, batch[i]);
        ptx::pin(batch[i][0]);
        if (!kGrouped) ptx::pin(batch[i][kTerms - 1]);
      }
      if constexpr (kGrouped) {
        ptx::wgmma_wait<0>();
        scale_groups();
      }
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatch * kTerms; ++i) {
        const int step = first + i / kTerms, offset = step / 4 * ring.kBoxBytes + step % 4 * 32;
        const uint64_t b =
            ptx::swizzled_rows(activations16 + stage * (ring.kActivationBytes / 16) + offset / 16);
        ptx::wgmma<typename Format::Type>(kGrouped ? unscaled[i / kTerms / kGroupSteps][i % kTerms] : sums,
                                          batch[i / kTerms][i % kTerms], b,
                                          !kGrouped || step % kGroupSteps > 0);
      }
      ptx::wgmma_commit();
      if constexpr (kGrouped) {
#pragma unroll
        for (int g = 0; g < kGroups; ++g) Format::factors(packed, first + g * kGroupSteps, factors[g]);
      } else {
        ptx::wgmma_wait<1>();
      }
      // The batch before has finished, which frees its registers and, at a chunk's start, its stage.
      if (first == 0 && c > 0 && ring.lane == 0) ptx::barrier_arrive(ring.drained(previous));
    }
    previous = stage;
    if (++stage == work.stages) stage = 0, parity ^= 1;
  }
  ptx::wgmma_wait<0>();
  kGrouped ? scale_groups() : ptx::pin(sums);
}

// Adds up the segments and writes the result. Fragment i belongs to the part that has segment i % segments,
// whose inbox is [i / segments][segment][lane].
template <class Ring, int Fragments>
__device__ __forceinline__ void finish(const Ring& ring, const float4 (&sums)[Fragments], Outputs outputs,
                                       int n, float lift) {
  const Params& p = ring.p;
  const WarpgroupWork& work = ring.work;
  const int column = ring.first_column + ring.lane % 4 * 2, segments = work.segments.value;
  outputs.widen(p);
  if (segments == 1) {
    const auto store_all = [&](bool words) {
#pragma unroll
      for (int f = 0; f < Fragments; ++f) outputs.store(p, n, column + 8 * f, sums[f], lift, words);
    };
    return stores_words(p) ? store_all(true) : store_all(false);  // so that the usual case has no branches
  }

  const int first = (4 * ring.team + ring.warp % 4) * Fragments;
  const bool clustered = work.cluster.value > 1;
  if (clustered) ptx::cluster_wait();  // every CTA has set up its barriers
#pragma unroll
  for (int f = 0; f < Fragments; ++f) {
    const int owner = work.segments.remainder(first + f);
    const uint32_t to_part = (work.cluster.quotient(owner) - ring.part) * work.part_bytes;
    const uint32_t to =
        ring.inbox + to_part + (first + f - owner + ring.segment) * kFragmentBytes + 16 * ring.lane;
    if (clustered) {
      ptx::send(work.cluster.remainder(owner), to, sums[f], ring.delivered() + to_part);
    } else {
      *reinterpret_cast<float4*>(ptx::shared_pointer(to)) = sums[f];
    }
  }
  clustered ? ptx::barrier_wait(ring.delivered(), 0) : ptx::sync_threads(128 * ring.blocks * segments);
#pragma unroll 1
  for (int slot = work.segments.quotient(first - ring.segment + segments - 1) * segments;
       slot + ring.segment < first + Fragments; slot += segments) {
    const uint8_t* received = ptx::shared_pointer(ring.inbox + slot * kFragmentBytes + 16 * ring.lane);
    outputs.store(p, n, column + 8 * (slot + ring.segment - first),
                  add_segments(received, kFragmentBytes, segments), lift, stores_words(p));
  }
}

// Launched with a grid of (groups * cluster, column blocks).
template <class Format, int Width>
__global__ void __launch_bounds__(kMaxWarpgroups * (128 + 32), 1)
    warpgroup_kernel(const __grid_constant__ Params p, const __grid_constant__ WarpgroupWork work,
                     const __grid_constant__ CUtensorMap x) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kFragments = Width / 8;
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  const Ring<Format::Tile::kBytes, Width> ring{p, work, uint32_t(ptx::uniform(ptx::shared_address(shared)))};
  if (ring.produces) return ring.produce(&x);

  const int n = (ring.first_block + ring.team) * kBlockN + ring.warp % 4 * kTileN + ring.lane / 4 * 2;
  Outputs outputs;
  outputs.fetch(p, n);
  if (ring.team == 0 && ring.warp % 4 == 0 && ptx::elect_one()) {
#pragma unroll 1
    for (int stage = 0; stage < work.stages; ++stage) ptx::barrier_init(ring.drained(stage), 4 * ring.blocks);
    if (work.cluster.value > 1) {
      const int segments = work.segments.value;
      const int owned = work.segments.quotient(4 * ring.blocks * kFragments - ring.segment + segments - 1);
      ptx::barrier_init(ring.delivered(), 1);
      ptx::barrier_expect(ring.delivered(), owned * segments * kFragmentBytes);
    }
    ptx::publish_barriers();
  }
  ring.barriers_ready();
  if (ring.team >= ring.blocks) return;
  float4 sums[kFragments] = {};
  consume<Format, Width>(ring, sums);
  finish(ring, sums, outputs, n, Format::kLift);
#else
  __trap();  // the plan picks this kernel only where the sm_90a code is loaded
#endif
}

}  // namespace jax_nvfp4
