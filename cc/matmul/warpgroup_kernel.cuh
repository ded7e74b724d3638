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

#include "matmul/exchange.cuh"
#include "matmul/main_loop.cuh"

namespace jax_nvfp4 {

// Launched with a grid of (groups * cluster, column blocks). `Fused` is for `fused_qkv`, with a head per
// cluster.
template <class Format, int Width, bool Fused>
__global__ void __launch_bounds__(most_warpgroups(Width) * (128 + 32), 1)
    warpgroup_kernel(bool followed, const __grid_constant__ Params p,
                     const __grid_constant__ WarpgroupWork work, const __grid_constant__ CUtensorMap x,
                     const __grid_constant__ HeadsIf<Fused> heads) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kFragments = Width / 8;
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  using OwnRing = Ring<Format::Tile::kBytes, Width>;
  using Exchange =
      std::conditional_t<Fused, HeadExchange<OwnRing, kFragments>, FragmentExchange<OwnRing, kFragments>>;
  const OwnRing ring{p, work, uint32_t(ptx::uniform(ptx::shared_address(shared)))};
  if (ring.produces)
    return ring.produce(&x, block_address(p, heads, ring.first_block, work.chunks, ring.kBlockBytes));

  ptx::let_next_kernel_start(followed);
  if (ring.team == 0 && ring.warp % 4 == 0 && ptx::elect_one()) {
#pragma unroll 1
    for (int stage = 0; stage < work.stages; ++stage) ptx::barrier_init(ring.drained(stage), 4 * ring.blocks);
    if (work.cluster.value > 1) {
      ptx::barrier_init(ring.delivered(), 1);
      ptx::barrier_expect(ring.delivered(), Exchange::expected_fragments(ring) * kFragmentBytes);
    }
    ptx::publish_barriers();
  }
  ring.barriers_ready();
  if (ring.team >= ring.blocks) return;
  if (work.cluster.value > 1) ptx::cluster_wait();  // every CTA has set up its barriers
  const int n = (ring.first_block + ring.team) * kBlockN + ring.warp % 4 * kTileN + ring.lane / 4 * 2;
  const uint32_t touched = touch_operands(p, heads, n);
  if constexpr (Width == kWidestNorm) {
    if (p.source == Source::kNormalized) ring.normalize_activations();
  }
  if (p.early) ptx::wait_for_previous_kernel();

  constexpr bool kTight = Width > 64 || (Width == 64 && Format::kWeightTerms > 1);
  constexpr bool kEager = is_eager(Format::Tile::kBytes, Format::kWeightTerms > 1, Width);
  float4 sums[kFragments] = {};
  typename OwnRing::Cursor cursor{ring};
  if constexpr (Width <= (Format::kScaleSteps || Format::kWeightTerms > 1 ? 0 : 16)) {
    Exchange exchange(ring, heads, n);
    consume<Format, kTight, kEager>(cursor, ring.chunks, sums);
    ptx::discard(touched);
    exchange.finish(sums, Format::kRescale);
  } else {
    consume<Format, kTight, kEager>(cursor, ring.chunks, sums);
    ptx::discard(touched);
    Exchange(ring, heads, n).finish(sums, Format::kRescale);
  }
#else
  __trap();  // the plan picks this kernel only where the sm_90a code is loaded
#endif
}

}  // namespace jax_nvfp4
