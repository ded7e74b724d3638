// Keys or values, from the paged cache to their ring of panels. Two warps bring the keys, and two the values.
//
// Every token of a step is read, from page 0 if its own does not exist. The mask hides any key, but a
// probability of zero does not hide a value that is not finite. So in a step that not all rows see, such a
// value becomes zero, and the rows that do see it are marked as spoiled. So are those that see a missing
// page. They end as NaN, as they do by `move_nans_to_keys` in the other kernels.
#pragma once

#include "attention/hopper/tiling.cuh"

namespace jax_nvfp4::hopper_prefill {

// A thread takes one 16-byte piece of some adjacent tokens, which lie in one page however small it is.
template <class T, bool AreValues>
class Producer {
 public:
  __device__ __forceinline__ Producer(const Rows& rows, const Steps<T>& steps, Tile<T>& tile,
                                      Memory<T>& memory)
      : rows_(rows), steps_(steps), tile_(tile), memory_(memory) {}

  __device__ __forceinline__ void run() {
    const uint32_t panels = steps_.count() * kPanels;
    if (panels == 0) return;
    look_up(0);
    if constexpr (Layout::kFp8) {
      copy_and_convert(panels);
    } else {
      copy_in_place(panels);
    }
  }

 private:
  using Layout = typename T::Layout;
  using Panel = Swizzled<T::kStep>;
  static constexpr int kPanels = AreValues ? T::kValuePanels : T::kKeyPanels;  // in a step
  static constexpr int kStages = AreValues ? T::kValueStages : T::kKeyStages;
  static constexpr int kPieces = T::kPanelFeatures * T::kCacheBytes / 16;  // of a token, in a panel
  static constexpr int kOwnTokens = T::kStep * kPieces / kProducerThreads;
  static constexpr int kRawPitch = 16 * kProducerThreads;  // a raw stage is [own token][thread]
  static_assert(kOwnTokens <= 16);

  // A 16-bit cache. The copies themselves arrive on the barrier, unless the thread has to look at them.
  __device__ __forceinline__ void copy_in_place(uint32_t panels) {
#pragma unroll 1
    for (uint32_t panel = 0; panel < panels; ++panel) {
      const uint32_t own = stage(panel) + Panel::offset(token_, piece_);
      const auto place = [&](int i) { return (own ^ Panel::offset(i % 8, 0)) + i / 8 * kSwizzleBytes; };
      const bool must_look = AreValues && (!page_exists() || !steps_.all_see(start(panel)));
      ring().wait_for_room(in_ring(panel));
      copy(panel, place);
      if (!must_look) {
        ptx::cp_async_arrive(ring().full_barrier(in_ring(panel)));
        continue;
      }
      ptx::cp_async_commit();
      ptx::cp_async_wait<0>();
      remove_faults(panel, place);
      ptx::mbarrier_arrive(ring().full_barrier(in_ring(panel)));
    }
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

  // An E4M3 cache. A thread converts what it copied itself, so the raw stages need no barrier.
  __device__ __forceinline__ void copy_and_convert(uint32_t panels) {
#pragma unroll 1
    for (int panel = -T::kRawStages; panel < int(panels); ++panel) {
      const uint32_t raw = first_stage() + kStages * T::kPanelBytes + 16 * thread_ +
                           uint32_t(panel) % T::kRawStages * (T::kPanelBytes / 2);
      const auto place = [&](int i) { return raw + i * kRawPitch; };
      if (panel >= 0) {
        ptx::cp_async_wait<T::kRawStages - 1>();
        if (AreValues && !steps_.all_see(start(panel))) remove_faults(panel, place);
        ring().wait_for_room(in_ring(panel));
        convert(raw, stage(panel));
        if constexpr (T::kProducerFences) ptx::fence_proxy_async();
        ptx::mbarrier_arrive(ring().full_barrier(in_ring(panel)));
      }
      if (panel + T::kRawStages < panels) copy(panel + T::kRawStages, place);
      ptx::cp_async_commit();
    }
  }

  // A raw piece is a slice, and becomes two pieces. Half of the lanes swap their odd and even tokens, so that
  // eight adjacent lanes store to all banks.
  __device__ __forceinline__ void convert(uint32_t raw, uint32_t panel) const {
    constexpr int kBatch = 4;  // loads in flight
    const uint32_t swap = thread_ / 4 % 2, own = panel + Panel::offset(token_ + swap, 2 * piece_);
    const uint32_t from[] = {raw + swap * kRawPitch, raw + (1 - swap) * kRawPitch};
#pragma unroll
    for (int first = 0; first < kOwnTokens; first += kBatch) {
      uint4 slices[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        slices[i] = ptx::shared_as<uint4>(from[i % 2] + (first + i / 2 * 2) * kRawPitch);
      }
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        ptx::shared_as<uint4>(own ^ Panel::offset(first + i / 2, i % 2)) = widen(slices[i / 2], i % 2);
      }
    }
  }

  // Half of a slice. Keys take the order of `Layout::feature`, which is the one in which decode sums them.
  static __device__ __forceinline__ uint4 widen(uint4 slice, int half) {
    if constexpr (AreValues) {
      const uint32_t low = half ? slice.z : slice.x, high = half ? slice.w : slice.y;
      return {e4m3_to_f16(low), e4m3_to_f16(low, 1), e4m3_to_f16(high), e4m3_to_f16(high, 1)};
    } else {
      return {e4m3_to_f16(slice.x, half), e4m3_to_f16(slice.y, half), e4m3_to_f16(slice.z, half),
              e4m3_to_f16(slice.w, half)};
    }
  }

  // Starts the copies of the thread's tokens, the i-th to `place(i)`, and looks up the next panel's page.
  template <class Place>
  __device__ __forceinline__ void copy(uint32_t panel, Place place) {
    const AttentionParams& p = rows_.p;
    const int first = start(panel) + token_;
    if (AreValues && !page_exists()) spoil_rows_that_see(first, kOwnTokens);
    const uint32_t slot = page_exists() ? page_ << p.page_shift | (first & ((1 << p.page_shift) - 1)) : 0;
    const uint32_t pitch = p.kv_heads.value * T::kHeadDim * T::kCacheBytes;
    const uint32_t in_head = panel % kPanels + (kPanels < T::kKeyPanels ? blockIdx.y * kPanels : 0);
    const uint8_t* from = static_cast<const uint8_t*>(AreValues ? p.v.data : p.k.data) +
                          uint64_t{slot} * pitch +
                          16 * ((rows_.kv_head * T::kKeyPanels + in_head) * kPieces + piece_);
    look_up(panel + 1);
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i, from += pitch) ptx::cp_async(true, place(i), from);
  }

  template <class Place>
  __device__ __forceinline__ void remove_faults(uint32_t panel, Place place) const {
    uint32_t faults = 0;  // a bit for each of the thread's tokens
#pragma unroll 4
    for (int i = 0; i < kOwnTokens; ++i) {
      const uint4 v = ptx::shared_as<uint4>(place(i));
      if (Layout::not_finite(v.x) | Layout::not_finite(v.y) | Layout::not_finite(v.z) |
          Layout::not_finite(v.w))
        faults |= 1 << i;
    }
#pragma unroll 1
    for (; faults; faults &= faults - 1) {
      const int i = __ffs(faults) - 1;
      ptx::shared_as<uint4>(place(i)) = {};
      spoil_rows_that_see(start(panel) + token_ + i, 1);
    }
  }

  __device__ __forceinline__ void spoil_rows_that_see(int first, int count) const {
    if (!steps_.wanted.meets(first, count)) return;
#pragma unroll 1
    for (int row = 0; row < T::kRows; ++row) {
      if (tile_.seen(rows_.p, row).meets(first, count)) tile_.spoiled[row] = true;
    }
  }

  __device__ __forceinline__ void look_up(uint32_t panel) {
    const AttentionParams& p = rows_.p;
    const int entry = min(int(start(panel) + token_) >> p.page_shift, p.table_width - 1);
    page_ = p.table[int64_t{rows_.sequence} * p.table_width + entry];
  }

  __device__ bool page_exists() const { return uint32_t(page_) < uint32_t(rows_.p.pages); }
  __device__ int start(uint32_t panel) const { return steps_.begin() + panel / kPanels * T::kStep; }

  // This class counts panels from the tile's first, and the ring from the CTA's.
  __device__ uint32_t in_ring(uint32_t panel) const { return steps_.before * kPanels + panel; }

  __device__ uint32_t first_stage() const {
    return ptx::shared_address(AreValues ? memory_.values : memory_.keys);
  }
  __device__ uint32_t stage(uint32_t panel) const {
    return first_stage() + in_ring(panel) % kStages * T::kPanelBytes;
  }

  __device__ const RingBarriers<kStages>& ring() const {
    if constexpr (AreValues) {
      return memory_.value_ring;
    } else {
      return memory_.key_ring;
    }
  }

  const Rows& rows_;
  const Steps<T>& steps_;
  Tile<T>& tile_;
  Memory<T>& memory_;
  const uint32_t thread_ = threadIdx.x % kProducerThreads;
  const uint32_t token_ = thread_ / kPieces * kOwnTokens, piece_ = thread_ % kPieces;
  int page_;  // of the next panel to copy
};

}  // namespace jax_nvfp4::hopper_prefill
