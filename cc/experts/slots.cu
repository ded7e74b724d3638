// The kernels before and after the grouped GEMM.
#include "device/arrays.cuh"
#include "device/pdl.cuh"
#include "experts/experts.h"
#include "experts/groups.cuh"
#include "experts/slots.cuh"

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
  trigger_next_kernel(pdl);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int column = Width * (blockIdx.y * kCombineThreads + threadIdx.x); column < p.length;
       column += Width * kCombineThreads * gridDim.y) {
    combine_columns<Width>(p, blockIdx.x, column);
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
