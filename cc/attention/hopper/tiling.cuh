// How Hopper's prefill kernel cuts up its work, and what it keeps in shared memory.
//
// A *tile* is some adjacent rows of one sequence and KV head, which walk their context together.
//
// Keys and values travel in *panels*: one step's tokens by at most 128 features, in the 16-bit type that the
// tensor cores multiply. So every head size has the same two rings, and a longer head takes more panels a
// step.
#pragma once

#include "attention/cache.cuh"
#include "attention/hopper/prefill.h"
#include "device/ptx_hopper.cuh"

namespace jax_nvfp4::hopper_prefill {

constexpr int kConsumerRows = 64;     // those of one `wgmma`
constexpr int kProducerThreads = 64;  // of the keys, and as many of the values

template <int HeadDim, Dtype Cache, int QueryTerms = 1>
struct Tiling {
  using Layout = CacheLayout<HeadDim, Cache>;
  static constexpr int kHeadDim = HeadDim, kStep = Layout::kStep, kQueryTerms = QueryTerms;
  static constexpr int kCacheBytes = bytes_of(Cache);

  static constexpr int kPanelFeatures = std::min(HeadDim, 128), kPanelSlices = kPanelFeatures / 16;
  static constexpr int kPanelBytes = kStep * kPanelFeatures * 2;

  // A consumer has registers for the outputs of one panel of values. With heads of up to 128, the consumers
  // have different rows. With longer ones they have the same rows and logits, and a panel of values each.
  static constexpr int kKeyPanels = HeadDim / kPanelFeatures, kValuePanels = kKeyPanels / shares(HeadDim);
  static constexpr int kConsumers = 2, kThreads = 128 * (kConsumers + 1);
  static constexpr int kRows = kConsumerRows * kConsumers / kValuePanels;
  static_assert(kValuePanels == 1 || kValuePanels == kConsumers);

  // The consumers of short heads have registers to spare.
  static constexpr int kProducerRegisters = HeadDim < 128 ? 56 : 40;
  static constexpr int kConsumerRegisters = HeadDim < 128 ? 224 : 232;
  static_assert(128 * (kProducerRegisters + kConsumers * kConsumerRegisters) <= 65536);

  // Panels in each ring. E4M3 is first copied as it is, into *raw* stages.
  static constexpr int kKeyStages = std::min(8, 65536 / kPanelBytes), kValueStages = 4;
  static constexpr int kRawStages = Layout::kParts > 1 ? 2 : 4;
  static constexpr int kRawBytes = Layout::kFp8 ? kRawStages * kPanelBytes / 2 : 0;

  // `wgmma` sees a panel only after a proxy fence. A producer that only copies does not wait for its copies,
  // and so leaves that to the consumers. So does one that has long heads to convert, and no time to spare.
  static constexpr bool kProducerFences = Layout::kFp8 && HeadDim <= 128, kConsumerFences = !kProducerFences;
};

// The consumers that have the same rows, and so the same queries, are a *crew*.
template <class T>
struct Crew {
  static constexpr int kThreads = 128 * T::kValuePanels;
  int index;

  __device__ explicit Crew(int consumer) : index(T::kValuePanels > 1 ? 0 : consumer) {}
  __device__ int first_row() const { return index * kConsumerRows; }
  __device__ void sync() const { ptx::sync_named(kThreads, 1 + index); }
};

// A matrix of 16-bit elements, as `wgmma` reads it: *blocks* of 64 columns, whose rows are 128 bytes with the
// 128-byte swizzle.
template <int Rows>
struct Swizzled {
  static constexpr int kBlockBytes = Rows * 128;

  // Of a row's 16-byte piece. Within eight rows of a block, XOR with an offset does XOR to the row and the
  // piece.
  static constexpr uint32_t offset(uint32_t row, uint32_t piece) {
    return piece / 8 * kBlockBytes + row * 128 + (piece ^ row) % 8 * 16;
  }

  // Of a slice of 16 columns, in a descriptor's units. The hardware applies the swizzle.
  static constexpr uint32_t slice_address(int slice) { return offset(0, 2 * slice) / 16; }
};

// Panels are numbered from the CTA's first, through all its tiles, and take the stages in turn. The tiles
// themselves have a ring too.
template <int Stages>
struct RingBarriers {
  uint64_t full[Stages], empty[Stages];

  __device__ void init(int producer_threads, int consumers) {
    for (int stage = 0; stage < Stages; ++stage) {
      ptx::mbarrier_init(ptx::shared_address(full + stage), producer_threads);
      ptx::mbarrier_init(ptx::shared_address(empty + stage), 4 * consumers);
    }
  }

  __device__ uint32_t full_barrier(uint32_t panel) const {
    return ptx::shared_address(full + panel % Stages);
  }

  __device__ void wait_until_full(uint32_t panel) const {
    ptx::mbarrier_wait(full_barrier(panel), panel / Stages % 2);
  }

  __device__ void wait_for_room(uint32_t panel) const {
    ptx::mbarrier_wait(ptx::shared_address(empty + panel % Stages), panel / Stages % 2 ^ 1);
  }

  // By each of its consumers' warps, once that and its `wgmma` have finished reading.
  __device__ void release(uint32_t panel) const {
    if (ptx::elect_one()) ptx::mbarrier_arrive(ptx::shared_address(empty + panel % Stages));
  }
};

// What the producers tell the consumers about a tile's rows.
template <class T>
struct Tile {
  int positions[T::kRows];
  bool spoiled[T::kRows];  // the row's whole head is to be NaN
  float v_scale;

  __device__ Range seen(const AttentionParams& p, int row) const { return visible(p, positions[row]); }
};

template <class T>
struct Memory {
  static constexpr int kQueryTermBytes = T::kRows * T::kHeadDim * 2;

  // The matrices, each at a multiple of `kSwizzleBytes`.
  uint8_t queries[T::kQueryTerms][kQueryTermBytes];
  uint8_t keys[T::kKeyStages * T::kPanelBytes + T::kRawBytes];  // the ring, and then the raw stages
  uint8_t values[T::kValueStages * T::kPanelBytes + T::kRawBytes];
  uint32_t ones[kSwizzleBytes / 4];  // the B of the row sums

  RingBarriers<T::kKeyStages> key_ring;
  RingBarriers<T::kValueStages> value_ring;
  RingBarriers<2> tile_ring;
  Tile<T> tiles[2];
  float factors[T::Layout::kParts][T::kRows];  // what makes a row's scores into logits

  __device__ Tile<T>& tile(uint32_t turn) { return tiles[turn % 2]; }
};

// The steps that a tile takes.
template <class T>
struct Steps {
  Range wanted, unmasked;  // by any of its rows, and by all
  uint32_t before;         // how many the CTA's earlier tiles took

  __device__ int begin() const { return wanted.first & -T::kStep; }
  __device__ bool any() const { return wanted.last >= 0; }
  __device__ int count() const { return any() ? uint32_t(wanted.last - begin()) / T::kStep + 1 : 0; }
  __device__ bool all_see(int start) const { return unmasked.covers(start, T::kStep); }
};

}  // namespace jax_nvfp4::hopper_prefill
