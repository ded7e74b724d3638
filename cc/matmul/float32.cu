#include "device/pdl.cuh"
#include "matmul/float32.cuh"
#include "matmul/float32.h"

namespace jax_nvfp4 {
namespace {

constexpr int kWarps = 4;

// A warp per `Rows` rows and `Outputs` outputs, in a block of (32, warps along N) and a grid of (M, N).
template <int Rows, int Outputs>
__global__ void __launch_bounds__(32 * kWarps)
    kernel(Pdl pdl, const __grid_constant__ MatmulParams p, const __grid_constant__ Routing routing, int m) {
  trigger_next_kernel(pdl);
  multiply_float32_rows<Rows, Outputs>(p, routing, m, blockIdx.x * Rows,
                                       (blockIdx.y * kWarps + threadIdx.y) * Outputs,
                                       gridDim.y * kWarps * Outputs, [] { wait_for_previous_kernel(); });
  flush_writes(pdl);
}

}  // namespace

void multiply_float32(Queue& queue, int rows, MatmulParams p, const Routing& routing) {
  p.stores_pairs = p.glu == Glu::kNone && p.n % 2 == 0;
  // Large tiles load less, but must leave every SM a CTA.
  const bool is_large =
      !routing.ids && rows >= 4 && ceil_div(rows, 8) * int64_t{p.n} >= 8 * kWarps * queue.gpu.sms;
  const int tile_rows = is_large ? 8 : 1, tile_outputs = kWarps * (is_large ? 8 : 2);
  const dim3 grid(ceil_div(rows, tile_rows), std::min(ceil_div(p.n, tile_outputs), 65535));
  queue.add("matmul_float32", is_large ? kernel<8, 8> : kernel<1, 2>,
            {.grid = grid, .block = dim3(32, kWarps)}, p, routing, rows);
}

}  // namespace jax_nvfp4
