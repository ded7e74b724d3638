// Prefill attention with `wgmma`, on sm_90a, with the bits of the other attention kernels.
//
// A CTA has some adjacent rows of one sequence and KV head, and an SM to itself. Its last warpgroup has the
// producers, which keep a ring of keys and a ring of values full, and convert E4M3 once for all the rows. The
// other warpgroups are consumers. They hold a span's sums and the total of the spans in registers, and so
// need no scratch.
#pragma once

#include "attention/hopper/consumer.cuh"
#include "attention/hopper/producer.cuh"
#include "attention/hopper/queries.cuh"
#include "device/pdl.cuh"

namespace jax_nvfp4::hopper_prefill {

// Sets up all of shared memory but the queries and the rings' stages. Rows that do not exist repeat the last
// one, so that they call for no mask.
template <class T>
__device__ __forceinline__ Steps<T> set_up(const Rows& rows, Memory<T>& memory) {
  if (threadIdx.x < T::kRows) {
    memory.seen[threadIdx.x] = visible(rows.p, rows.position(min(int(threadIdx.x), rows.count - 1)));
    memory.spoiled[threadIdx.x] = false;
  }
  if (threadIdx.x < kSwizzleBytes / 4) memory.ones[threadIdx.x] = power_of_two<typename T::Layout::Type>(0);
  if (threadIdx.x == T::kThreads - 1) {
    memory.key_ring.init(T::kConsumers);
    memory.value_ring.init(T::kConsumers / T::kValuePanels);
  }
  __syncthreads();

  Range any = memory.seen[threadIdx.x % 32], all = any;
#pragma unroll
  for (int first = 32; first < T::kRows; first += 32) {
    const Range one = memory.seen[first + threadIdx.x % 32];
    any = {.first = min(any.first, one.first), .last = max(any.last, one.last)};
    all = {.first = max(all.first, one.first), .last = min(all.last, one.last)};
  }
  return {.wanted = seen_by_any({any, any}), .unmasked = seen_by_all({all, all})};
}

// Launched with a grid of (sequences * kv_heads * tiles of rows, shares of the features). Late queries have
// the most to do, and go first.
template <class T>
__global__ void __launch_bounds__(T::kThreads, 1) kernel(Pdl pdl, const __grid_constant__ AttentionParams p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  auto& memory = *reinterpret_cast<Memory<T>*>(shared);
  const int warpgroup = ptx::uniform(threadIdx.x / 128);

  // While the kernel before still runs.
  trigger_next_kernel(pdl);
  const int sequence_heads = p.sequences * p.kv_heads.value;
  const int row_tile = (gridDim.x - 1 - blockIdx.x) / sequence_heads;
  const Rows rows(p, blockIdx.x % sequence_heads, row_tile * T::kRows, T::kRows);
  const float scale = logit_scale(p);
  const Steps<T> steps = set_up(rows, memory);
  wait_for_previous_kernel();

  if (warpgroup == T::kConsumers) {
    ptx::give_up_registers<T::kProducerRegisters>();
    if (ptx::uniform(threadIdx.x / kProducerThreads % 2)) {
      Producer<T, /*AreValues=*/true>(rows, steps, memory).run();
    } else {
      Producer<T, /*AreValues=*/false>(rows, steps, memory).run();
    }
  } else {
    ptx::take_registers<T::kConsumerRegisters>();
    write_queries(rows, scale, memory);
    ptx::fence_proxy_async();  // for the ones too
    ptx::sync_named(128 * T::kConsumers, kConsumersBarrier);
    Consumer<T>(rows, steps, memory, warpgroup).run();
    flush_writes(pdl);
  }
#else
  __trap();  // `suits` picks this kernel only where the sm_90a code is loaded
#endif
}

template <class T>
void launch_tiling(Queue& queue, const AttentionParams& p) {
  static_assert(sizeof(Memory<T>) <= kMostSharedBytes);
  const int row_tiles = ceil_div(p.queries * p.group.value, T::kRows);
  queue.add("attention_warpgroup", kernel<T>,
            {.grid = dim3(p.sequences * p.kv_heads.value * row_tiles, shares(T::kHeadDim)),
             .block = dim3(T::kThreads),
             .shared_bytes = sizeof(Memory<T>)},
            p);
}

}  // namespace jax_nvfp4::hopper_prefill
