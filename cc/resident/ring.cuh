// The ring through which weights, keys and values reach the consumers. Its *entries* differ in size, and are
// numbered through the whole launch. Producers and consumers each work out the same sequence of them.
//
// The ring is deep, so that memory goes on streaming while the consumers wait for other CTAs. But what those
// CTAs send queues behind the loads. So only a few bytes are in flight, unless they are *urgent*: while the
// consumers are in a main loop, and not near its end.
#pragma once

#include "resident/shared.cuh"

namespace jax_nvfp4::resident {

#if __CUDA_ARCH__ >= 900
constexpr bool kHasBulkCopies = true;
#else
constexpr bool kHasBulkCopies = false;
#endif

// In flight to one SM. The first just about fills an H100's bandwidth. A main loop is near its end when it
// has so many chunks left.
constexpr int kCalmBytes = 28 * 1024, kUrgentBytes = 64 * 1024;
constexpr int kCalmChunks = 3;

// Experts' weights come late, after the routing, and so are always urgent. But large ones stream for so long
// that a quick start matters less than a short queue.
constexpr int kLargeExpertBytes = 3 << 20, kUrgentBytesOfLargeExperts = 32 * 1024;

// A consumer skips the entries of other warps, yet must be sure that the one which had an mbarrier before has
// arrived. So there are twice as many mbarriers as entries.
constexpr int kMostEntries = kRingBarriers / 2;

__device__ __forceinline__ uint64_t& full_barrier(uint32_t entry) {
  return control().full[entry % kRingBarriers];
}
__device__ __forceinline__ uint32_t parity_of(uint32_t entry) { return entry / kRingBarriers % 2; }

__device__ __forceinline__ bool has_arrived(uint32_t entry) {
  return ptx::mbarrier_test(ptx::shared_address(&full_barrier(entry)), parity_of(entry));
}

// In shared memory. It is valid once the entry has arrived.
__device__ __forceinline__ uint32_t address_of(uint32_t entry) {
  return control().addresses[entry % kRingBarriers];
}

__device__ __forceinline__ uint32_t wait_for_entry(uint32_t entry) {
  wait_for(full_barrier(entry), parity_of(entry));
  return address_of(entry);
}

__device__ __forceinline__ volatile uint32_t& next_entry(int consumer) {
  return control().next_entry[consumer];
}

// The warp will read no entry before this one. An SM does a warp's accesses to shared memory in order, so
// this store needs no fence, where an arrival on an mbarrier would.
__device__ __forceinline__ void release_before(uint32_t entry) {
  __syncwarp();
  next_entry(threadIdx.y) = entry;
}

__device__ __forceinline__ volatile uint32_t& urgent_until() { return control().urgent_until; }

// How many entries of some size may be in flight.
struct Depth {
  int calm, urgent;

  static __device__ __forceinline__ Depth of(int bytes, bool always_urgent, int urgent_bytes = kUrgentBytes) {
    const auto entries = [&](int in_flight) {
      return min(max(int(in_flight * ptx::reciprocal(bytes) + 0.5f), 1), 16);
    };
    const int urgent = entries(urgent_bytes);
    return {always_urgent ? urgent : entries(kCalmBytes), urgent};
  }
};

// Each producer warp has a copy, and all make the same calls of `place`. They take turns at filling the
// entries.
class RingWriter {
 public:
  // Gives the next entry its place, where there is `room` for so many bytes before the ring's end. It returns
  // whether this warp is to fill it.
  __device__ __forceinline__ bool place(uint32_t bytes, uint32_t room = 0) {
    bytes = round_up(bytes, 128);
    if (end_offset_ + max(bytes, room) > capacity_) {
      end_ += capacity_ - end_offset_;
      end_offset_ = 0;
    }
    if (++entry_ % kMostEntries == lane()) own_start_ = end_;
    address_ = first_byte_ + end_offset_;
    end_ += bytes;
    end_offset_ += bytes;
    turns_to_wait_ = turns_to_wait_ ? turns_to_wait_ - 1 : kProducers - 1;
    return turns_to_wait_ == 0;
  }

  // Waits until that entry may be filled, and returns its shared address.
  __device__ __forceinline__ uint32_t open(Depth depth) const {
    uint32_t needed;  // by consumer `lane`
#pragma unroll 1
    for (uint32_t tries = 0;; ++tries) {
      needed = next_entry(lane() % kConsumers);
      const uint32_t its_start = __shfl_sync(ptx::kAllLanes, own_start_, needed % kMostEntries);
      const int behind = entry_ - needed;
      if (__all_sync(ptx::kAllLanes,
                     (behind <= 0) | ((behind < kMostEntries) & (end_ - its_start <= capacity_))))
        break;
      if (tries == kMostTriesInCta) __trap();
      __nanosleep(64);
    }
    if constexpr (kHasBulkCopies) ptx::fence_proxy_async();  // from the consumers' accesses to TMA's
    const bool is_urgent = __any_sync(ptx::kAllLanes, int(needed - urgent_until()) < 0);
    const uint32_t in_flight = is_urgent ? depth.urgent : depth.calm;
    if (lane() == 0) control().addresses[entry_ % kRingBarriers] = address_;
    if (entry_ >= in_flight) wait_for(full_barrier(entry_ - in_flight), parity_of(entry_ - in_flight));
    return address_;
  }

  // An entry without bytes, which has a number in the place of its address.
  __device__ __forceinline__ void announce(uint32_t number) {
    if (!place(0)) return;
    address_ = number;
    open({.calm = kMostEntries, .urgent = kMostEntries});
    arrive_as_warp(full_barrier(entry_));
  }

  __device__ uint32_t full() const { return ptx::shared_address(&full_barrier(entry_)); }

  // After the warp's `cp.async`.
  __device__ __forceinline__ void close() const {
    ptx::cp_async_hold(full());
    arrive_as_warp(full_barrier(entry_));
  }

 private:
  uint32_t first_byte_ = first_address() + control().header.ring;
  uint32_t capacity_ = control().header.ring_bytes;

  int turns_to_wait_ = warp() - kConsumers + 1;
  uint32_t entry_ = UINT32_MAX, address_ = 0;
  uint32_t end_offset_ = 0;  // of that entry, in the ring
  uint32_t end_ = 0;         // the same, counted on through every lap
  uint32_t own_start_ = 0;   // counted so too, of the last entry whose number ends in the lane's
};

}  // namespace jax_nvfp4::resident
