// What all of the resident kernel's warps use: its shared memory, and waits that end.
#pragma once

#include "device/ptx_hopper.cuh"
#include "resident/program.h"

namespace jax_nvfp4::resident {

// A block is (32, kWarps): the consumers, the producers and the usher.
__device__ __forceinline__ int lane() { return threadIdx.x; }
__device__ __forceinline__ int warp() { return ptx::uniform(threadIdx.y); }

// Only ptxas gets to see the constant. The stage before it in nvcc 13.0 never finishes with one.
__device__ __forceinline__ uint32_t first_address() {
  uint32_t address;
  asm("mov.u32 %0, %1;" : "=r"(address) : "n"(kFirstAddress));
  return address;
}

__device__ __forceinline__ Control& control() { return ptx::shared_as<Control>(first_address()); }

__device__ __forceinline__ Stage& stage_at(int index) {
  return ptx::shared_as<Stage>(first_address() + sizeof(Control) + index * sizeof(Stage));
}

__device__ __forceinline__ Progress& own_progress() { return control().progress[threadIdx.y]; }

// All lanes store the same value, once all have read the old one.
__device__ __forceinline__ void set_progress(int Progress::* field, int value) {
  __syncwarp();
  own_progress().*field = value;
}

__device__ __forceinline__ uint32_t workspace() { return first_address() + control().header.workspace; }

__device__ __forceinline__ bool has_work(const Stage& stage) { return stage.rank < stage.items; }

// Waits count their tries and not the time, which also passes while another process has the GPU. Only a wait
// for other CTAs could be in vain. So the usher gives up first, after several seconds, and says why.
constexpr uint32_t kMostTriesInGrid = 1 << 24, kMostTriesInCta = 1 << 30;

__device__ __forceinline__ void wait_for(const uint64_t& barrier, uint32_t parity = 0) {
  ptx::mbarrier_wait_or_trap<kMostTriesInCta>(ptx::shared_address(&barrier), parity);
}

// One arrival for the warp, after all that its lanes have done.
__device__ __forceinline__ void arrive_as_warp(uint64_t& barrier) {
  __syncwarp();
  if (lane() == 0) ptx::mbarrier_arrive(ptx::shared_address(&barrier));
}

// Until every CTA has finished that stage, and so all before it.
__device__ __forceinline__ void wait_until_done(int stage) {
  if (stage != kNoStage) wait_for(stage_at(stage).done);
}

// For a small constant that the consumers will read on their critical path. Each CTA takes a few of its
// lines, and so has the address translated too.
__device__ __forceinline__ void prefetch_share(Floats array, int count) {
  constexpr int kLine = 128, kSharers = 64;
  const int lines = ceil_div(count * bytes_of(array.dtype), kLine);
#pragma unroll 1
  for (int line = min(blockIdx.x % kSharers, lines - 1); array && line < lines; line += kSharers) {
    ptx::prefetch_l2(static_cast<const uint8_t*>(array.data) + line * kLine);
  }
}

// Named barriers.
enum : int { kConsumersBarrier = 1, kFinishersBarrier, kBlanksBarrier, kFirstTeamBarrier };

__device__ __forceinline__ void sync_consumers() { ptx::sync_named(kConsumerThreads, kConsumersBarrier); }

}  // namespace jax_nvfp4::resident
