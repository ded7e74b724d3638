// Keys and values, from the paged cache to shared memory. They stay in the cache's type there.
#pragma once

#include "attention/rows.cuh"
#include "device/arrays.cuh"
#include "geometry.h"

namespace jax_nvfp4 {

template <int HeadDim, Dtype Cache>
struct CacheLayout {
  using Type = std::conditional_t<Cache == Dtype::kBf16, bf16, f16>;  // what the tensor cores multiply
  static constexpr Dtype kDtype = Cache;
  static constexpr bool kFp8 = Cache == Dtype::kE4M3;
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kStep = step_tokens(HeadDim, bytes_of(Cache));
  static constexpr int kSpan = span_tokens(HeadDim, bytes_of(Cache));

  // Where a head is cut into parts, each warp of the CTA has one, and all that follows is about that part.
  static constexpr int kFeatures = HeadDim > kLongestWholeHead ? 128 : HeadDim;
  static constexpr int kParts = HeadDim / kFeatures;
  static __device__ int part() { return kParts > 1 ? threadIdx.x / 32 : 0; }

  static constexpr int kSlices = kFeatures / 16;  // a *slice* is 16 features: one MMA step of Q K^T
  static constexpr int kTokenBytes = kFeatures * bytes_of(Cache);
  static constexpr int kPieces = kTokenBytes / 16;  // a *piece* is 16 bytes: one `cp.async`

  // A warp's queries, as fragments. A query keeps 11 bits in float16, but needs two terms of bfloat16 for
  // that.
  static constexpr int kQueryTerms = Cache == Dtype::kBf16 ? 2 : 1;
  static constexpr int kQueryTermBytes = kSlices * kFragmentBytes;
  static constexpr int kQueryBytes = kQueryTerms * kQueryTermBytes;

  // Where a token's piece lies in shared memory, swizzled so that `ldmatrix` finds eight tokens in all banks.
  static __device__ uint32_t offset(uint32_t token, uint32_t piece) {
    return token * kTokenBytes + 16 * (piece ^ (kPieces >= 8 ? token % 8 : token / 2 % 4));
  }

  // Which of a slice's features are the lane's first and second pair. `ldmatrix` hands out four bytes each,
  // so in E4M3 a lane's pairs are adjacent. The queries are permuted to match.
  static __device__ int feature(int pair) {
    return kFp8 ? threadIdx.x % 4 * 4 + 2 * pair : threadIdx.x % 4 * 2 + 8 * pair;
  }

  // Sets the sign bit of each element that is not finite. Such an element has all the bits of `kMarks` set,
  // and only then does the addition carry into the sign.
  static __device__ uint32_t not_finite(uint32_t word) {
    constexpr uint32_t kExponents = both(Cache == Dtype::kBf16 ? 0x7F80 : 0x7C00);
    constexpr uint32_t kMarks = kFp8 ? 0x7F7F7F7F : kExponents;
    constexpr uint32_t kSigns = kFp8 ? 0x80808080 : both(0x8000);
    return ((word & kMarks) + (kSigns - kMarks)) & kSigns;
  }
};

// Calls `work.operator()<Layout>()` with the layout of a call's cache.
template <class Work>
constexpr void with_layout(const AttentionParams& p, Work work) {
  const auto for_head = [&]<int HeadDim>() {
    if (p.k.dtype == Dtype::kE4M3) return work.template operator()<CacheLayout<HeadDim, Dtype::kE4M3>>();
    if (p.k.dtype == Dtype::kF16) return work.template operator()<CacheLayout<HeadDim, Dtype::kF16>>();
    work.template operator()<CacheLayout<HeadDim, Dtype::kBf16>>();
  };
  with_head_dim(p, for_head);
}

constexpr uint32_t kNan = 0xFFFFFFFF;  // in every type

// For a piece of a token that only some rows see. A probability of zero does not hide a NaN among the values,
// but the mask does hide a NaN score. So the fault moves to the key.
template <class Layout>
__device__ __forceinline__ void move_nan_to_key(uint32_t key, uint32_t value) {
  const uint4 v = ptx::shared_as<uint4>(value);
  if (Layout::not_finite(v.x) | Layout::not_finite(v.y) | Layout::not_finite(v.z) | Layout::not_finite(v.w)) {
    ptx::shared_as<uint4>(value) = {};
    ptx::shared_as<uint4>(key) = {kNan, kNan, kNan, kNan};
  }
}

// `Threads` threads copy `Tokens` tokens' keys and values. Each takes one piece of some adjacent tokens.
template <class Layout, int Tokens, int Threads>
class TokenCopier {
 public:
  // `thread` is among the `Threads`.
  __device__ explicit TokenCopier(uint32_t thread = threadIdx.x - Threads * Layout::part())
      : token_(thread / Layout::kPieces * kOwnTokens), piece_(thread % Layout::kPieces) {}

  // Reads the page table for the tokens from `start`. It is apart from the copies so that it can run ahead.
  __device__ __forceinline__ void look_up(const Rows& rows, int start) {
    const AttentionParams& p = rows.p;
    const int32_t* table = p.table + int64_t{rows.sequence} * p.table_width;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      pages_[run] = table[min(int(start + token_ + run * kRun) >> p.page_shift, p.table_width - 1)];
    }
  }

  // Each commits a group of copies. Tokens outside `wanted` become zeros, and the keys of a page that does
  // not exist become NaN.
  __device__ __forceinline__ void copy_keys(const Rows& rows, int start, Range wanted, uint32_t to) const {
    copy(rows, rows.p.k, start, wanted, to, kNan);
  }
  __device__ __forceinline__ void copy_values(const Rows& rows, int start, Range wanted, uint32_t to) const {
    copy(rows, rows.p.v, start, wanted, to, 0);
  }

  // `move_nan_to_key` for the thread's own pieces, once its copies have arrived.
  __device__ __forceinline__ void move_nans_to_keys(uint32_t keys, uint32_t values) const {
#pragma unroll 2
    for (int i = 0; i < kOwnTokens; ++i) move_nan_to_key<Layout>(keys + place(i), values + place(i));
  }

 private:
  static constexpr int kOwnTokens = Tokens * Layout::kPieces / Threads;
  static constexpr int kRun = std::min(kOwnTokens, 16);  // tokens that lie in one page, however small it is
  static constexpr int kRuns = kOwnTokens / kRun;

  __device__ __forceinline__ void copy(const Rows& rows, Floats cache, int start, Range wanted, uint32_t to,
                                       uint32_t if_missing) const {
    const AttentionParams& p = rows.p;
    const uint32_t pitch = p.kv_heads.value * Layout::kParts * Layout::kTokenBytes;
    const uint64_t policy = ptx::cache_policy(/*once=*/p.queries * p.group.value <= kWarpRows);
    // ptxas 13.0 makes an illegal instruction of a copy that has a policy, if it can keep a part of the
    // shared address in a uniform register. It cannot see through a shuffle.
    const uint32_t own_tokens =
        __shfl_sync(ptx::kAllLanes, to + token_ * Layout::kTokenBytes, threadIdx.x % 32);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const bool exists = uint32_t(pages_[run]) < uint32_t(p.pages);
      const int first = start + token_ + run * kRun;
      const uint32_t slot = exists ? pages_[run] << p.page_shift | (first & ((1 << p.page_shift) - 1)) : 0;
      const uint8_t* from =
          static_cast<const uint8_t*>(cache.data) + uint64_t{slot} * pitch +
          ((rows.kv_head * Layout::kParts + Layout::part()) * Layout::kTokenBytes + 16 * piece_);
      if (exists && wanted.covers(first, kRun)) {  // the usual case
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const uint32_t among_own = place(run * kRun + i) - token_ * Layout::kTokenBytes;
          ptx::cp_async(own_tokens + among_own, from + uint64_t{pitch} * i, policy);
        }
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < kRun; ++i, from += pitch) {
        const uint32_t address = to + place(run * kRun + i);
        ptx::cp_async(exists, address, from, wanted.has(first + i) ? 16 : 0);
        if (!exists) ptx::shared_as<uint4>(address) = {if_missing, if_missing, if_missing, if_missing};
      }
    }
    ptx::cp_async_commit();
  }

  __device__ uint32_t place(int i) const { return Layout::offset(token_ + i, piece_); }

  const uint32_t token_, piece_;  // the thread's first token, and its piece of each
  int pages_[kRuns];
};

// Until the thread's copies of keys have arrived. Those of values may still be in flight, unless the rows
// differ in what they see.
template <class Copier>
__device__ __forceinline__ void wait_for_keys(const Copier& copier, bool rows_see_alike, uint32_t keys,
                                              uint32_t values) {
  if (rows_see_alike) {
    ptx::cp_async_wait<1>();
  } else {
    ptx::cp_async_wait<0>();
    copier.move_nans_to_keys(keys, values);
  }
}

}  // namespace jax_nvfp4
