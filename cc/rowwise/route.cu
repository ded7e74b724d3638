#include "device/pdl.cuh"
#include "geometry.h"
#include "rowwise/route.cuh"

namespace jax_nvfp4 {
namespace {

constexpr int kWarps = 4;

// A warp per row.
template <int Held>
__global__ void __launch_bounds__(32 * kWarps) route_kernel(Pdl pdl, const RouteParams p) {
  // In this order, so that the experts' CTAs start on an empty GPU. Any sooner, they would all crowd into the
  // few SMs that the products before have left free.
  wait_for_previous_kernel();
  trigger_next_kernel(pdl);
  const int64_t row = blockIdx.x * kWarps + threadIdx.y;
  if (row >= p.rows) return;
  const int64_t first_slot = row * (p.top_k + p.shared);
  route_row<Held>(p, row, p.ids + first_slot, p.gates + first_slot);
  flush_writes(pdl);
}

}  // namespace

void route(Queue& queue, const RouteParams& p) {
  if (p.rows == 0) return;
  with_held_keys(p.experts, [&]<int Held>() {
    queue.add("route", route_kernel<Held>,
              {.grid = dim3(ceil_div(p.rows, kWarps)), .block = dim3(32, kWarps)}, p);
  });
}

}  // namespace jax_nvfp4
