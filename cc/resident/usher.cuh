// The barrier among the CTAs, which one warp of each keeps, so that no other warp waits for a fence.
//
// There is one counter. Each CTA adds one when it has finished an awaited stage, and then polls until all
// have. No value that a stage computes takes part, so no NaN or other pattern can confuse it.
#pragma once

#undef NDEBUG  // a failed assertion is the only way in which a kernel can say why it stops
#include <cassert>

#include "resident/shared.cuh"
#include "rowwise/route.cuh"

namespace jax_nvfp4::resident {

template <class Condition>
__device__ __forceinline__ void poll_until(Condition holds) {
  uint32_t tries = 0;
#pragma unroll 1
  while (!holds() && ++tries < kMostTriesInGrid) continue;
  assert(tries < kMostTriesInGrid &&
         "jax_nvfp4: a CTA of the resident kernel is missing. Set JAX_NVFP4_CHAIN=separate");
}

// The signals are XLA's scratch, and may hold anything, such as what an earlier launch left. So the first CTA
// clears the counters, and then tells the others. Each of those first clears its own word: whatever it finds
// there later is therefore from this launch. The first CTA repeats itself until all have answered.
__device__ __forceinline__ void clear_signals(Signals& signals) {
  uint32_t* const words = signals.may_start;
  if (blockIdx.x > 0) {
    if (lane() > 0) return;
    ptx::store_relaxed(words + blockIdx.x, 0);
    poll_until([&] { return ptx::load_acquire(words + blockIdx.x) != 0; });
    return ptx::increment_release(&signals.answers);
  }
  if (lane() < 2) ptx::store_relaxed(lane() ? &signals.answers : &signals.arrivals, 0);
  __syncwarp();
  ptx::fence_gpu();
  poll_until([&] {
    for (int cta = 1 + lane(); cta < gridDim.x; cta += 32) ptx::store_relaxed(words + cta, 1);
    return ptx::load_acquire(&signals.answers) == gridDim.x - 1;
  });
}

// The gates of a routing are not needed until the second product ends, but take one warp microseconds. So
// they are the usher's work too, a row to a CTA, and hold up no consumer.
static __device__ __noinline__ void run_route(int index) {
  const Stage& stage = stage_at(index);
  const RouteParams& p = stage.routes;
#pragma unroll 1
  for (int row = stage.rank; row < p.rows; row += gridDim.x) {
    const int first = row * (p.top_k + p.shared);
    with_held_keys(p.experts,
                   [&]<int Held>() -> void { route_row<Held>(p, row, p.ids + first, p.gates + first); });
  }
}

__device__ __forceinline__ void record(Trace& trace, uint32_t count, const Stage& stage) {
  const bool is_product = stage.kind == Kind::kProduct;
  trace.count = count;
  trace.stages[count - 1] = {.nanoseconds = uint32_t(ptx::nanoseconds()),
                             .kind = uint32_t(stage.kind),
                             .n = is_product ? uint32_t(stage.product.p.n) : 0,
                             .k = is_product ? uint32_t(stage.product.p.k) : 0};
}

__device__ __forceinline__ void run_usher() {
  const Header& header = control().header;
  uint32_t* const counter = &header.signals->arrivals;
  clear_signals(*header.signals);

  // No CTA arrives for a stage before the last one is done, so the counts of two never mix.
  uint32_t barriers = 0;
#pragma unroll 1
  for (int index = 0; index < header.stages; ++index) {
    Stage& stage = stage_at(index);
    __syncwarp();
    if (has_work(stage)) stage.kind == Kind::kRoute ? run_route(index) : wait_for(stage.finished);
    __syncwarp();
    if (!stage.is_awaited || lane() > 0) continue;
    ++barriers;
    ptx::increment_release(counter);
    poll_until([&] { return ptx::load_acquire(counter) >= barriers * gridDim.x; });
    ptx::mbarrier_arrive(ptx::shared_address(&stage.done));
    if (header.trace && blockIdx.x == 0) record(*header.trace, barriers, stage);
  }
}

}  // namespace jax_nvfp4::resident
