// The `wgmma` kernel for many rows, on sm_90a. It computes the segments of K one after another, and keeps a
// running total, which gives the bits that adding them at the end does.
//
// A CTA stays on its SM and takes tile after tile of `Width` columns, by a block of 64 outputs for each of
// its two teams. Its producer runs ahead into the next tile. Two CTAs may be a cluster, in one of two ways:
//
//   sharers     have adjacent outputs, and each copies half of the activations to both;
//   splitters   have the same tile, and take its segments in turn.
//
// If the last tiles would leave half of the SMs idle, each becomes two tiles for one team.
#pragma once

#include "matmul/main_loop.cuh"
#include "matmul/wide_store.cuh"

namespace jax_nvfp4 {

// Between splitters. CTA r keeps the total of team r, and the other CTA's team r sends it each segment's
// sums.
template <class Ring>
struct Relay {
  const Ring& ring;
  int parity = 0;

  __device__ uint32_t inbox() const { return ring.inbox + threadIdx.x % 128 * 16; }
  __device__ uint32_t remote(uint32_t address) const { return ptx::in_cta(1 - ring.work.rank(), address); }

  // Also before the CTA ends, since it must outlive the other's arrivals.
  __device__ void wait_until_read() const { ptx::barrier_wait(ring.outbox_drained(), parity ^ 1); }

  template <int Fragments>
  __device__ __forceinline__ void send(const float4 (&sums)[Fragments]) {
    const uint32_t to = remote(inbox()), barrier = remote(ring.inbox_filled());
    wait_until_read();
#pragma unroll
    for (int f = 0; f < Fragments; ++f) ptx::send(to + 4 * f * kFragmentBytes, sums[f], barrier);
    parity ^= 1;
  }

  template <int Fragments>
  __device__ __forceinline__ void add_to(float4 (&total)[Fragments]) {
    if (threadIdx.x % 32 == 0) ptx::barrier_expect(ring.inbox_filled(), Fragments * kFragmentBytes);
    ptx::barrier_wait(ring.inbox_filled(), parity);
    const auto* sums = reinterpret_cast<const float4*>(ptx::shared_pointer(inbox()));
#pragma unroll
    for (int f = 0; f < Fragments; ++f) total[f] = add(total[f], sums[128 * f]);
    __syncwarp();
    ptx::barrier_arrive_in_cluster(threadIdx.x % 32 == 0, remote(ring.outbox_drained()));
    parity ^= 1;
  }
};

template <class Format, int Width, class Ring, class MaybeHeads>
__device__ __forceinline__ void consume_tiles(Ring ring, const Params& p, const MaybeHeads& heads, int team) {
  constexpr int kFragments = Width / 8;
  constexpr bool kTotal = Width <= kWidestTotal, kFused = std::is_same_v<MaybeHeads, Heads>;
  const WideWork& work = ring.work;
  const bool splits = kTotal && !kFused && work.splitters > 1, sends = splits && team != work.rank();
  Relay<Ring> relay{ring};
#pragma unroll 1
  for (int index = blockIdx.x; index < work.tiles; index += gridDim.x) {
    if (team >= work.teams_of(index)) return;  // a halved tile is a CTA's last
    ring.speak_for(kWideTeams / work.teams_of(index));
    const WideTile tile(work, index);
    const int n = tile.first_block * kBlockN + threadIdx.x / 4 * 2;
    const uint32_t touched = touch_operands(p, heads, min(n, p.n - 1));
    float4 total[kFragments];
#pragma unroll
    for (float4& fragment : total) fragment = {kNothing, kNothing, kNothing, kNothing};
    int segment = kTotal ? work.first_segment() : 0;
#pragma unroll 1
    do {
      float4 sums[kFragments] = {};
      consume<Format, Width == kWidestTotal, false>(ring, ptx::uniform(work.segment_chunks.size(segment)),
                                                    sums);
      ring.release(0);
      if (sends) {
        relay.send(sums);
        continue;
      }
      if (splits && team == 1) relay.add_to(total);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) total[f] = kTotal ? add(total[f], sums[f]) : sums[f];
      if (splits && team == 0) relay.add_to(total);
    } while (kTotal && (segment += work.splitters) < work.segments);

    ptx::discard(touched);
    if constexpr (kFused) {
      finish_heads(p, heads, tile, ring.inbox, total, Format::kRescale);
    } else {
      const Outputs outputs(p, n);
      if (!Format::kScaleSteps && work.staged) {
        ring.wait(0), ring.wait(1);
        if (sends) {
          ring.drain_stage();
        } else {
          stage_outputs<typename Format::Type>(p, outputs, ring.box(team), total, Format::kRescale);
          hand_over(team);
        }
        ring.advance();
      } else if (!sends) {
        store_all(p, outputs, n, Columns(p, tile.column_block), total, Format::kRescale);
      }
    }
  }
  if (sends) relay.wait_until_read();
}

// Launched with a CTA per SM. The widest has no registers for a total, and takes one segment only.
template <class Format, int Width, bool Fused>
__global__ void __launch_bounds__(128 * (kWideTeams + 1), 1)
    wide_kernel(bool followed, const __grid_constant__ Params p, const __grid_constant__ WideWork work,
                const __grid_constant__ WideMaps maps, const __grid_constant__ HeadsIf<Fused> heads) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  WideRing<Format::Tile::kBytes, Width> ring{work, uint32_t(ptx::uniform(ptx::shared_address(shared)))};
  const int team = ptx::uniform(threadIdx.x / 128);
  ptx::let_next_kernel_start(followed);
  if (threadIdx.x < 2 * work.stages) {
    ptx::prefetch_map(&maps.x);
    ptx::barrier_init(ring.filled(threadIdx.x), 1);
    ptx::barrier_init(ring.drained(threadIdx.x), 4 * kWideTeams * work.sharers);
    if (threadIdx.x < 2) ptx::barrier_init(threadIdx.x ? ring.inbox_filled() : ring.outbox_drained(), 4);
    ptx::publish_barriers();
  }
  __syncthreads();
  if (work.cluster > 1) ptx::cluster_arrive(), ptx::cluster_wait();
  ptx::wait_for_previous_kernel();

  if (team == kWideTeams) {
    ptx::give_up_registers<24>();
    const int warp = ptx::uniform(threadIdx.x / 32) % 4;
    if (warp == 0) {
      if (ptx::elect_one()) ring.produce(p, heads, maps);
    } else if (!Fused && work.staged && warp <= kWideTeams) {
      store_staged(ring, p, &maps.out, warp - 1);
    }
  } else {
    ptx::take_registers<240>();
    consume_tiles<Format, Width>(ring, p, heads, team);
  }
#else
  __trap();  // the plan picks this kernel only where the sm_90a code is loaded
#endif
}

}  // namespace jax_nvfp4
