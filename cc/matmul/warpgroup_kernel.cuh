// The `wgmma` kernel for few rows, on sm_90a. It computes the segments of K side by side.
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

#include "matmul/main_loop.cuh"
#include "matmul/ring.cuh"

namespace jax_nvfp4 {

// To a part of the cluster's CTA `rank`, whose `delivered` barrier counts it.
template <class Ring>
__device__ __forceinline__ void deliver(const Ring& ring, int rank, uint32_t to, float4 sums,
                                        uint32_t barrier) {
  if (ring.work.cluster.value > 1) {
    ptx::send(rank, to, sums, barrier);
  } else {
    *reinterpret_cast<float4*>(ptx::shared_pointer(to)) = sums;
  }
}

template <class Ring>
__device__ __forceinline__ void await_delivery(const Ring& ring, uint32_t barrier) {
  ring.work.cluster.value > 1 ? ptx::barrier_wait(barrier, 0) : ptx::sync_threads(ring.consumers());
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
  if (segments == 1) return store_all(p, outputs, n, ring.first_column, sums, lift);

  const int first = (4 * ring.team + ring.warp % 4) * Fragments;
  if (work.cluster.value > 1) ptx::cluster_wait();  // every CTA has set up its barriers
#pragma unroll
  for (int f = 0; f < Fragments; ++f) {
    const int owner = work.segments.remainder(first + f);
    const uint32_t to_part = (work.cluster.quotient(owner) - ring.part) * work.part_bytes;
    const uint32_t to =
        ring.inbox + to_part + (first + f - owner + ring.segment) * kFragmentBytes + 16 * ring.lane;
    deliver(ring, work.cluster.remainder(owner), to, sums[f], ring.delivered() + to_part);
  }
  await_delivery(ring, ring.delivered());
#pragma unroll 1
  for (int slot = work.segments.quotient(first - ring.segment + segments - 1) * segments;
       slot + ring.segment < first + Fragments; slot += segments) {
    const uint8_t* received = ptx::shared_pointer(ring.inbox + slot * kFragmentBytes + 16 * ring.lane);
    const float4 total[] = {add_segments(segments, [&](int s) { return received + s * kFragmentBytes; })};
    outputs.store(p, n, column + 8 * (slot + ring.segment - first), total, lift);
  }
}

// How many of its pairs of columns a CTA finishes, where it has one head. Pair i is the CTA's of rank i %
// cluster.
template <class Ring>
__device__ __forceinline__ int owned_pairs(const Ring& ring, int width) {
  const int pairs = (min(ring.p.columns - ring.first_column, width) + 1) / 2;
  return ring.work.cluster.quotient(pairs - ptx::rank_in_cluster() + ring.work.cluster.value - 1);
}

// The same for a head. A pair's owner gets a line from each segment, in the inbox of the sender's part, which
// is [i / cluster][sender's rank]. The first part's barrier counts them all.
template <class Ring, int Fragments>
__device__ __forceinline__ void finish_head(const Ring& ring, const Heads& heads,
                                            const float4 (&sums)[Fragments], float lift) {
  const WarpgroupWork& work = ring.work;
  const Divisor cluster = work.cluster;
  const int line = line_bytes(ring.blocks), rank = ptx::rank_in_cluster(), own = ring.part * work.part_bytes;
  if (cluster.value > 1) ptx::cluster_wait();
#pragma unroll
  for (int f = 0; f < Fragments; ++f) {
    const int pair = 4 * f + ring.lane % 4, owner = cluster.remainder(pair);
    const uint32_t to =
        ring.inbox + (pair - owner + rank) * line + 16 * (32 * ring.team + ring.warp % 4 * 8 + ring.lane / 4);
    if (ring.first_column + 2 * pair < ring.p.columns)
      deliver(ring, owner, to, sums[f], ring.delivered() - own);
  }

  const int slices = 8 * ring.blocks, count = 2 * owned_pairs(ring, 8 * Fragments), shift = __ffs(slices) - 1;
  const StagedSlice slice(ring.p, heads, 8 * ring.first_block + (threadIdx.x & (slices - 1)));
  const auto column_of = [&](int i) {
    return ring.first_column + 2 * (i / 2 * cluster.value + rank) + i % 2;
  };
  int i = threadIdx.x >> shift;
  HeadSlice::Row row = slice.fetch_column(column_of(i), i < count);
  await_delivery(ring, ring.delivered() - own);
#pragma unroll 1
  while (ptx::uniform(i) < count) {
    const int next = i + 16 * work.parts.value;
    const HeadSlice::Row next_row = slice.fetch_column(column_of(next), next < count);
    const uint32_t lines = ring.inbox - own + min(i, count - 1) / 2 * cluster.value * line;
    slice.finish_column(row, i, kBlockN * ring.first_block, work.segments.value, lift, [&](int s) {
      return lines + cluster.quotient(s) * work.part_bytes + cluster.remainder(s) * line;
    });
    i = next, row = next_row;
  }
}

// Launched with a grid of (groups * cluster, column blocks). `Fused` is for `fused_qkv`, with a head per
// group.
template <class Format, int Width, bool Fused>
__global__ void __launch_bounds__(most_warpgroups(Width) * (128 + 32), 1)
    warpgroup_kernel(const __grid_constant__ Params p, const __grid_constant__ WarpgroupWork work,
                     const __grid_constant__ CUtensorMap x, const __grid_constant__ HeadsIf<Fused> heads) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kFragments = Width / 8;
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  const Ring<Format::Tile::kBytes, Width> ring{p, work, uint32_t(ptx::uniform(ptx::shared_address(shared)))};
  if (ring.produces)
    return ring.produce(&x, block_address(p, heads, ring.first_block, work.chunks, ring.kBlockBytes));

  ptx::let_next_kernel_start();
  const int n = (ring.first_block + ring.team) * kBlockN + ring.warp % 4 * kTileN + ring.lane / 4 * 2;
  Outputs outputs;
  if constexpr (Fused) {
    warm_slice(p, heads, n);
  } else {
    outputs.fetch(p, n);
  }
  if (ring.team == 0 && ring.warp % 4 == 0 && ptx::elect_one()) {
#pragma unroll 1
    for (int stage = 0; stage < work.stages; ++stage) ptx::barrier_init(ring.drained(stage), 4 * ring.blocks);
    if (work.cluster.value > 1) {
      const int segments = work.segments.value;
      const int owned =
          Fused ? owned_pairs(ring, Width) * ring.blocks
                : work.segments.quotient(4 * ring.blocks * kFragments - ring.segment + segments - 1);
      ptx::barrier_init(ring.delivered(), 1);
      ptx::barrier_expect(ring.delivered(), owned * segments * kFragmentBytes);
    }
    ptx::publish_barriers();
  }
  ring.barriers_ready();
  if (ring.team >= ring.blocks) return;
  if constexpr (Width == kWidestNorm) {
    if (p.source == Source::kNormalized) ring.normalize_activations();
  }
  if (p.early) ptx::wait_for_previous_kernel();

  float4 sums[kFragments] = {};
  typename decltype(ring)::Cursor cursor{ring};
  consume<Format, (Width > 96 || (Width == 64 && Format::kTerms > 1))>(cursor, ring.chunks, sums);
  if constexpr (Fused) {
    finish_head(ring, heads, sums, Format::kLift);
  } else {
    finish(ring, sums, outputs, n, Format::kLift);
  }
#else
  __trap();  // the plan picks this kernel only where the sm_90a code is loaded
#endif
}

}  // namespace jax_nvfp4
