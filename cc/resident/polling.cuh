// How a stage gets the results of the one before it sooner than the barrier can tell it that they are there.
//
// The barrier takes three trips to L2: the writer's fence, the counter, and then the read. So at the start of
// a launch the results are filled with *blanks*, all ones, and a reader loads them again and again until it
// finds none. A result may happen to be all ones too. Then the reader goes on until the barrier ends its
// wait, so every bit pattern is handed over correctly.
#pragma once

#include "device/team.cuh"
#include "resident/shared.cuh"

namespace jax_nvfp4::resident {

constexpr uint32_t kBlank = 0xFFFFFFFF;

// Stages write and poll for these only after a barrier, so all CTAs have been through this by then.
__device__ __forceinline__ void fill_blanks() {
#pragma unroll 1
  for (int index = threadIdx.y; index < control().header.stages; index += kConsumers) {
    uint32_t* const words = stage_at(index).blank;
    const int count = stage_at(index).blank_words;
#pragma unroll 1
    for (int i = 32 * blockIdx.x + lane(); i < count; i += 32 * gridDim.x) words[i] = kBlank;
  }
}

// A `PlainReader` that notices blanks. No element is stored in pieces, so one that is not blank is whole.
class PollingReader {
 public:
  __device__ __forceinline__ uint4 four(Floats array, int64_t first) {
    if (array.dtype == Dtype::kF32) return at(static_cast<const uint4*>(array.data) + (first >> 2));
    const uint2 halves = ptx::load_relaxed<uint2>(static_cast<const uint2*>(array.data) + (first >> 2));
    largest_halves_ = __vmaxu2(largest_halves_, __vmaxu2(halves.x, halves.y));
    return {halves.x, halves.y, 0, 0};
  }

  __device__ __forceinline__ uint32_t one(Floats array, uint32_t index) {
    if (array.dtype == Dtype::kF32) return at(static_cast<const uint32_t*>(array.data) + index);
    const uint32_t half = ptx::load_relaxed<uint16_t>(static_cast<const uint16_t*>(array.data) + index);
    largest_halves_ = __vmaxu2(largest_halves_, half);
    return half;
  }

  template <class Floats32>
  __device__ __forceinline__ Floats32 at(const Floats32* address) {
    if constexpr (sizeof(Floats32) == 16) {
      const uint4 words = ptx::load_relaxed<uint4>(address);
      largest_ = max(max(max(largest_, words.x), words.y), max(words.z, words.w));
      return bit_cast<Floats32>(words);
    } else if constexpr (sizeof(Floats32) == 8) {
      const uint2 words = ptx::load_relaxed<uint2>(address);
      largest_ = max(largest_, max(words.x, words.y));
      return bit_cast<Floats32>(words);
    } else {
      const uint32_t word = ptx::load_relaxed<uint32_t>(address);
      largest_ = max(largest_, word);
      return bit_cast<Floats32>(word);
    }
  }

  // For values that were loaded some other way.
  __device__ __forceinline__ void check_halves(uint4 words) {
    largest_halves_ =
        __vmaxu2(__vmaxu2(__vmaxu2(largest_halves_, words.x), words.y), __vmaxu2(words.z, words.w));
  }
  __device__ __forceinline__ void check_word(uint32_t word) { largest_ = max(largest_, word); }

  __device__ bool saw_blank() const {
    return (largest_ == kBlank) | (largest_halves_ >= 0xFFFF0000) | (uint16_t(largest_halves_) == 0xFFFF);
  }

 private:
  uint32_t largest_ = 0, largest_halves_ = 0;
};

// Some adjacent consumer warps, as a team of `device/team.cuh`.
template <int Threads>
class Team {
 public:
  static constexpr int kCount = kConsumerThreads / Threads;

  __device__ explicit Team(const Stage& stage)
      : before_operands_(stage.before_operands), polled_(stage.polled) {}

  __device__ int index() const { return threadIdx.y * 32 / Threads; }
  __device__ int thread() const { return (threadIdx.y * 32 + lane()) % Threads; }
  __device__ int threads() const { return Threads; }

  __device__ void wait_for_operands() const { wait_until_done(max(before_operands_, polled_)); }

  // It ends at the latest when the usher's wait does.
  template <class Read>
  __device__ __forceinline__ void read_operands(Read read) const {
    const uint32_t done = ptx::shared_address(&stage_at(max(polled_, 0)).done);
    wait_until_done(before_operands_);
#pragma unroll 1
    while (true) {
      const bool is_complete = polled_ == kNoStage || ptx::mbarrier_test(done, 0);
      PollingReader reader;
      read(reader);
      if (__all_sync(ptx::kAllLanes, is_complete | !reader.saw_blank())) break;
    }
  }

  __device__ void sync() const { ptx::sync_named(Threads, barrier()); }
  __device__ bool any(bool own) const { return ptx::any_at_named(Threads, barrier(), own); }

 private:
  __device__ int barrier() const { return kFirstTeamBarrier + index(); }

  const int before_operands_, polled_;
};

}  // namespace jax_nvfp4::resident
