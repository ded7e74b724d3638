// The kernels before and after the grouped GEMM.
#include "device/arrays.cuh"
#include "device/pdl.cuh"
#include "experts/experts.h"
#include "experts/groups.cuh"

namespace jax_nvfp4::experts {
namespace {

constexpr int kGroupCtas = 16, kGroupWarps = 32, kCombineThreads = 128;

// The grouped GEMM always follows, so this need not flush its writes.
__global__ void __launch_bounds__(32 * kGroupWarps)
    group_kernel(Pdl pdl, const __grid_constant__ GroupParams p) {
  extern __shared__ __align__(8) int workspace[];
  const Grouper grouper(p.routing, p.groups, p.tile_rows, p.terms, workspace);
  trigger_next_kernel(pdl);
  grouper.clear();
  __syncthreads();
  wait_for_previous_kernel();
  grouper.group<16>(p.routing.ids, blockIdx.x, kGroupCtas);
}

// A thread per token and `Width` results.
template <int Width>
__global__ void __launch_bounds__(kCombineThreads) combine_kernel(Pdl pdl, const CombineParams p) {
  constexpr int kLoadsInFlight = 8;
  using Vector = std::conditional_t<Width == 4, float4, float>;
  trigger_next_kernel(pdl);
  wait_for_previous_kernel();
  const int64_t token = blockIdx.x;
#pragma unroll 1
  for (int column = Width * (blockIdx.y * kCombineThreads + threadIdx.x); column < p.length;
       column += Width * kCombineThreads * gridDim.y) {
    const int64_t at = token * p.length + column;
    float4 residual = {};
    if (p.residual && Width == 4) residual = widen_four(fetch_four(p.residual, at), p.residual.dtype);
    if (p.residual && Width == 1) residual.x = load_one(p.residual.from(at), 0);

    float4 total = {};
#pragma unroll 1
    for (int first = 0; first < p.top_k; first += kLoadsInFlight) {
      // No load waits for an id, so a slot that is not routed reads stale scratch, and drops it.
      int ids[kLoadsInFlight];
      uint32_t gates[kLoadsInFlight];
      float4 products[kLoadsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int64_t slot = token * p.top_k + first + i;
        ids[i] = -1;
        gates[i] = 0;
        if (first + i >= p.top_k) continue;
        ids[i] = p.ids[slot];
        if (p.gates) gates[i] = fetch_one(p.gates, slot);
        reinterpret_cast<Vector&>(products[i]) =
            __ldcs(reinterpret_cast<const Vector*>(p.products + slot * p.length + column));
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const auto term = [&](float product) { return gated_term(p, ids[i], gates[i], product); };
        total =
            add(total, {term(products[i].x), term(products[i].y), term(products[i].z), term(products[i].w)});
      }
    }

    if (p.residual) total = add(total, residual);
    if (Width == 4) store_four(p.out, at, total);
    if (Width == 1) store_one(p.out, at, total.x);
  }
  flush_writes(pdl);
}

}  // namespace

void group_slots(Queue& queue, const GroupParams& p) {
  const int bytes = sizeof(int) * grouper_words(p.routing.experts);
  queue.add("group_slots", group_kernel,
            {.grid = dim3(kGroupCtas), .block = dim3(32, kGroupWarps), .shared_bytes = bytes}, p);
}

void combine_slots(Queue& queue, int tokens, const CombineParams& p) {
  const int width = p.length % 4 ? 1 : 4;
  const dim3 grid(tokens, std::min(ceil_div(p.length, width * kCombineThreads), 65535));
  queue.add("combine_slots", width == 4 ? combine_kernel<4> : combine_kernel<1>,
            {.grid = grid, .block = dim3(kCombineThreads)}, p);
}

}  // namespace jax_nvfp4::experts
