// Prefill attention with `wgmma`, on sm_90a, with the bits of the other attention kernels.
//
// A CTA has an SM to itself, and takes one tile of rows after another. Its last warpgroup has the producers,
// which keep a ring of keys and a ring of values full, and convert E4M3 once for all the rows. They run ahead
// into the next tile, so that its first panels are there when the consumers come to it. The other warpgroups
// are the consumers. They hold a span's sums and the total of the spans in registers, and so need no scratch.
#pragma once

#include "attention/hopper/consumer.cuh"
#include "attention/hopper/producer.cuh"
#include "attention/hopper/queries.cuh"
#include "attention/hopper/tiles.cuh"
#include "device/pdl.cuh"

namespace jax_nvfp4::hopper_prefill {

template <class T>
__device__ __forceinline__ void set_up(Memory<T>& memory) {
  if (threadIdx.x < kSwizzleBytes / 4) {
    memory.ones[threadIdx.x] = power_of_two<typename T::Layout::Type>(0);
    ptx::fence_proxy_async();
  }
  if (threadIdx.x == T::kThreads - 1) {
    memory.key_ring.init(kProducerThreads, T::kConsumers);
    memory.value_ring.init(kProducerThreads, T::kConsumers / T::kValuePanels);
    memory.tile_ring.init(2 * kProducerThreads, T::kConsumers);
  }
  __syncthreads();
}

template <class T>
__device__ __forceinline__ void produce(const AttentionParams& p, const Schedule& schedule,
                                        Memory<T>& memory) {
  const bool has_values = ptx::uniform(threadIdx.x / kProducerThreads % 2);
#pragma unroll 1
  for (uint32_t turn = 0, steps_before = 0; schedule.has(turn); ++turn) {
    const Rows rows = schedule.rows(p, turn, T::kRows);
    set_up_tile(rows, turn, memory);
    const Steps<T> steps = wait_for_tile(p, turn, steps_before, memory);
    if (turn == 0) wait_for_previous_kernel();
    if (has_values) {
      Producer<T, /*AreValues=*/true>(rows, steps, memory.tile(turn), memory).run();
    } else {
      Producer<T, /*AreValues=*/false>(rows, steps, memory.tile(turn), memory).run();
    }
    steps_before += steps.count();
  }
}

template <class T>
__device__ __forceinline__ void consume(const AttentionParams& p, const Schedule& schedule, Memory<T>& memory,
                                        int consumer) {
  wait_for_previous_kernel();
#pragma unroll 1
  for (uint32_t turn = 0, steps_before = 0; schedule.has(turn); ++turn) {
    const Rows rows = schedule.rows(p, turn, T::kRows);
    write_queries(rows, Crew<T>(consumer), memory);
    const Steps<T> steps = wait_for_tile(p, turn, steps_before, memory);
    Consumer<T>(rows, steps, memory.tile(turn), memory, consumer).run();
    __syncwarp();
    memory.tile_ring.release(turn);
    steps_before += steps.count();
  }
}

// Launched with a grid of (at most as many CTAs as tiles, shares of the features).
template <class T>
__global__ void __launch_bounds__(T::kThreads, 1)
    kernel(Pdl pdl, const __grid_constant__ AttentionParams p, const __grid_constant__ Schedule schedule) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared[];
  auto& memory = *reinterpret_cast<Memory<T>*>(shared);
  const int warpgroup = ptx::uniform(threadIdx.x / 128);

  trigger_next_kernel(pdl);
  set_up(memory);
  if (warpgroup == T::kConsumers) {
    ptx::give_up_registers<T::kProducerRegisters>();
    produce(p, schedule, memory);
  } else {
    ptx::take_registers<T::kConsumerRegisters>();
    consume(p, schedule, memory, warpgroup);
    flush_writes(pdl);
  }
#else
  __trap();  // `suits` picks this kernel only where the sm_90a code is loaded
#endif
}

// The schedule is fixed, so it suits one sequence, whose tiles' work falls steadily. Several may have any
// lengths. Then each tile gets a CTA, and the GPU hands them to the SMs as those come free.
inline int most_ctas(const Gpu& gpu, const AttentionParams& p) {
  return p.sequences == 1 ? std::max(1, gpu.sms / shares(p.head_dim)) : INT_MAX;
}

template <class T>
void launch_tiling(Queue& queue, const AttentionParams& p) {
  static_assert(sizeof(Memory<T>) <= kMostSharedBytes);
  const int sequence_heads = p.sequences * p.kv_heads.value;
  const int tiles = sequence_heads * ceil_div(p.queries * p.group.value, T::kRows);
  queue.add("attention_warpgroup", kernel<T>,
            {.grid = dim3(std::min(tiles, most_ctas(queue.gpu, p)), shares(T::kHeadDim)),
             .block = dim3(T::kThreads),
             .shared_bytes = sizeof(Memory<T>)},
            p, Schedule{.sequence_heads = Divisor::of(sequence_heads), .tiles = tiles});
}

}  // namespace jax_nvfp4::hopper_prefill
