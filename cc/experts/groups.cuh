// Groups slots by expert, and cuts each expert's rows into row tiles: a counting sort, by one whole CTA.
//
// The order within an expert is left to the atomics. It changes no result, since a row's sums do not depend
// on its place in a tile.
#pragma once

#include "experts/slots.cuh"

namespace jax_nvfp4::experts {

// For a block of (32, warps).
class Grouper {
 public:
  __device__ Grouper(const Routing& routing, const Groups& groups, int tile_rows, int terms, int* workspace)
      : routing_(routing),
        groups_(groups),
        log_terms_(terms - 1),
        tile_slots_(tile_rows >> log_terms_),
        warp_totals_(reinterpret_cast<int2*>(workspace)),
        counts_(workspace + 2 * 32) {}

  // It needs no ids, so it can come before they are there. The CTA must meet after it.
  __device__ __forceinline__ void clear() const {
    for (int expert = thread_; expert < routing_.experts; expert += threads_) counts_[expert] = 0;
  }

  // Returns whether some expert has several tiles. Scattered stores to global memory are slow from one SM, so
  // a power of two of CTAs may each take a `share` of the experts. They all count, and list the same tiles.
  template <int LoadsInFlight>
  __device__ __forceinline__ bool group(const int32_t* ids, int share = 0, int shares = 1) const {
    for_routed_slots<LoadsInFlight>(ids, [&](int, int expert) { atomicAdd(&counts_[expert], 1); });
    __syncthreads();
    const bool has_shared_weights = __syncthreads_or(list_tiles());
    for_routed_slots<LoadsInFlight>(ids, [&](int slot, int expert) {
      if ((expert & (shares - 1)) == share) groups_.slots[atomicAdd(&counts_[expert], 1)] = slot;
    });
    return has_shared_weights;
  }

  // CTAs that each make their own groups must agree on which slots a tile has. So this puts the slots of
  // experts with several tiles in ascending order. Each of those takes a warp.
  __device__ __forceinline__ void sort_shared_weights(const int32_t* ids) const {
    const int lane = threadIdx.x, count = *groups_.tile_count;
#pragma unroll 1
    for (int base = 32 * threadIdx.y; base < count; base += threads_) {
      const RowTile* const own = groups_.tiles + base + lane;
      const bool starts_expert =
          base + lane < count && own->shares_weight && (base + lane == 0 || own[-1].weight != own->weight);
      for (uint32_t left = __ballot_sync(ptx::kAllLanes, starts_expert); left; left &= left - 1) {
        const RowTile tile = groups_.tiles[base + __ffs(left) - 1];
        int next = tile.first >> log_terms_;
#pragma unroll 2
        for (int slot = lane; slot - lane < routing_.slots; slot += 32) {
          const bool chose_it = slot < routing_.slots && ids[slot] == tile.weight;
          const uint32_t choosers = __ballot_sync(ptx::kAllLanes, chose_it);
          if (chose_it) groups_.slots[next + __popc(choosers & ((1u << lane) - 1))] = slot;
          next += __popc(choosers);
        }
      }
    }
  }

  __device__ __forceinline__ void copy_ids(int32_t* to) const {
#pragma unroll 4
    for (int slot = thread_; slot < routing_.slots; slot += threads_) to[slot] = __ldcg(routing_.ids + slot);
  }

 private:
  template <int LoadsInFlight, class Visit>
  __device__ __forceinline__ void for_routed_slots(const int32_t* ids, Visit visit) const {
#pragma unroll 1
    for (int first = thread_; first < routing_.slots; first += LoadsInFlight * threads_) {
      int own[LoadsInFlight];
#pragma unroll
      for (int i = 0; i < LoadsInFlight; ++i) {
        own[i] = first + i * threads_ < routing_.slots ? ids[first + i * threads_] : -1;
      }
#pragma unroll
      for (int i = 0; i < LoadsInFlight; ++i) {
        if (is_routed(own[i], routing_.experts)) visit(first + i * threads_, own[i]);
      }
    }
  }

  __device__ int tiles_for(int slots) const {
    return slots <= tile_slots_ ? slots > 0 : ceil_div(slots, tile_slots_);
  }

  // The sum of `own` over the threads before this one.
  __device__ __forceinline__ int2 exclusive_scan(int2 own) const {
    int2 sum = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int2 before = {__shfl_up_sync(ptx::kAllLanes, sum.x, distance),
                           __shfl_up_sync(ptx::kAllLanes, sum.y, distance)};
      if (threadIdx.x >= distance) sum = {sum.x + before.x, sum.y + before.y};
    }
    if (threadIdx.x == 31) warp_totals_[threadIdx.y] = sum;
    __syncthreads();
    const int2 earlier = threadIdx.x < threadIdx.y ? warp_totals_[threadIdx.x] : int2{0, 0};
    return {__reduce_add_sync(ptx::kAllLanes, earlier.x) + sum.x - own.x,
            __reduce_add_sync(ptx::kAllLanes, earlier.y) + sum.y - own.y};
  }

  // Each thread lists the tiles of some adjacent experts, and replaces their counts by where their slots go.
  // Returns whether one of them has several tiles.
  __device__ __forceinline__ bool list_tiles() const {
    const int each = ceil_div(routing_.experts, threads_);
    const int first = thread_ * each, end = min(first + each, routing_.experts);
    int2 own = {0, 0};  // slots and tiles
#pragma unroll 1
    for (int expert = first; expert < end; ++expert) {
      own = {own.x + counts_[expert], own.y + tiles_for(counts_[expert])};
    }
    auto [slot, tile] = exclusive_scan(own);

    bool has_shared_weights = false;
#pragma unroll 1
    for (int expert = first; expert < end; ++expert) {
      const int count = counts_[expert], tiles = tiles_for(count), last = slot + count;
      counts_[expert] = slot;
      has_shared_weights |= tiles > 1;
      // Equal shares, but in whole steps of the widths.
      const int share = tiles > 1 ? min(round_up(ceil_div(count, tiles), 16), tile_slots_) : count;
#pragma unroll 1
      for (int i = 0; i < tiles; ++i) {
        const int next = min(slot + share, last);
        groups_.tiles[tile++] = {.first = slot << log_terms_,
                                 .end = next << log_terms_,
                                 .weight = expert,
                                 .shares_weight = tiles > 1};
        slot = next;
      }
    }
    if (thread_ == threads_ - 1) *groups_.tile_count = tile;
    return has_shared_weights;
  }

  const Routing& routing_;
  const Groups groups_;
  const int log_terms_, tile_slots_;
  int2* const warp_totals_;
  int* const counts_;
  const int thread_ = threadIdx.y * 32 + threadIdx.x, threads_ = blockDim.y * 32;
};

}  // namespace jax_nvfp4::experts
