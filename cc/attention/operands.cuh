// Queries, keys and values, from global memory to the tensor cores' registers.
//
// A *row* is one query of one head. The rows of a sequence and KV head go query by query, and a warp's MMA
// takes 16. The MMA's A operand is always rows, so the keys and values are converted from E4M3 by whoever
// uses them.
#pragma once

#include <climits>

#include "arrays.cuh"
#include "attention/attention.h"
#include "geometry.h"
#include "mma.cuh"
#include "ptx.cuh"

namespace jax_nvfp4 {

constexpr int kWarpRows = 16;

template <int HeadDim, Dtype Cache>
struct CacheLayout {
  using Type = std::conditional_t<Cache == Dtype::kBf16, bf16, f16>;
  static constexpr bool kFp8 = Cache == Dtype::kE4M3;
  static constexpr int kHeadDim = HeadDim, kSlices = HeadDim / 16;  // of 16 features
  static constexpr int kTokenBytes = HeadDim * bytes_of(Cache), kPieces = kTokenBytes / 16;
  static constexpr int kSpan = span_tokens(HeadDim, bytes_of(Cache));
  // A query keeps 11 bits in float16, but needs two terms of bfloat16.
  static constexpr int kTermBytes = kSlices * kFragmentBytes,
                       kQueryBytes = (Cache == Dtype::kBf16 ? 2 : 1) * kTermBytes;

  // Where 16 bytes of a token lie in shared memory, swizzled for `ldmatrix`.
  static __device__ uint32_t offset(uint32_t token, uint32_t piece) {
    return token * kTokenBytes + 16 * (piece ^ (kPieces >= 8 ? token % 8 : token / 2 % 4));
  }

  // Which of a slice's features are the lane's first and second pair. `ldmatrix` hands out four bytes each.
  static __device__ int feature(int pair) {
    return kFp8 ? threadIdx.x % 4 * 4 + 2 * pair : threadIdx.x % 4 * 2 + 8 * pair;
  }

  // Marks elements that are not finite.
  static __device__ uint32_t not_finite(uint32_t word) {
    constexpr uint32_t kOnes = kFp8 ? 0x7F7F7F7F : both(Cache == Dtype::kBf16 ? 0x7F80 : 0x7C00);
    constexpr uint32_t kTops = kFp8 ? 0x80808080 : both(0x8000);
    return ((word & kOnes) + (kTops - kOnes)) & kTops;
  }
};

// The positions from `first` to `last`.
struct Range {
  int first, last;

  __device__ bool has(int position) const { return first <= position && position <= last; }
  __device__ bool meets(int from, int count) const { return first < from + count && from <= last; }
  __device__ bool covers(int from, int count) const { return first <= from && from + count - 1 <= last; }
};

// Some adjacent rows of one sequence and KV head.
struct Rows {
  const AttentionParams& p;
  int sequence, kv_head, first, count;

  __device__ Rows(const AttentionParams& p, int unit, int first, int most)
      : p(p),
        sequence(p.kv_heads.quotient(unit)),
        kv_head(p.kv_heads.remainder(unit)),
        first(first),
        count(min(most, p.queries * p.group.value - first)) {}

  __device__ int query(int row) const { return sequence * p.queries + p.group.quotient(first + row); }
  __device__ int64_t index(int row) const {
    return (query(row) * p.kv_heads.value + kv_head) * p.group.value + p.group.remainder(first + row);
  }
  __device__ int position(int row) const { return row < count ? p.positions[query(row)] : -1; }
};

__device__ __forceinline__ bool beyond_table(const AttentionParams& p, int position) {
  return position >> p.page_shift >= p.table_width;
}

// What a query reads. One that is beyond its table reads nothing, and gets NaN at the end.
__device__ __forceinline__ Range visible(const AttentionParams& p, int position) {
  return position < 0 || beyond_table(p, position) ? Range{INT_MAX, -1}
                                                   : Range{max(position - (p.window - 1), 0), position};
}

// Over the warp: the least range that has all of the lanes', and the part that they share.
__device__ __forceinline__ Range hull(Range a, Range b) {
  return {__reduce_min_sync(0xFFFFFFFF, min(a.first, b.first)),
          __reduce_max_sync(0xFFFFFFFF, max(a.last, b.last))};
}

__device__ __forceinline__ Range overlap(Range a, Range b) {
  return {__reduce_max_sync(0xFFFFFFFF, max(a.first, b.first)),
          __reduce_min_sync(0xFFFFFFFF, min(a.last, b.last))};
}

// `Threads` threads copy `Tokens` tokens' keys and values. Each takes one piece of some adjacent tokens.
template <class Layout, int Tokens, int Threads>
struct TokenCopier {
  static constexpr int kCount = Tokens * Layout::kPieces / Threads;
  static constexpr int kRun = std::min(kCount, 16),
                       kRuns = kCount / kRun;  // a run is within the smallest page
  const uint32_t token = threadIdx.x / Layout::kPieces * kCount, piece = threadIdx.x % Layout::kPieces;
  int pages[kRuns];

  __device__ __forceinline__ void look_up(const Rows& rows, int start) {
    const AttentionParams& p = rows.p;
    const int32_t* table = p.table + int64_t{rows.sequence} * p.table_width;
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      pages[run] = table[min(int(start + token + run * kRun) >> p.page_shift, p.table_width - 1)];
  }

  // Each is a group of copies. Tokens that no row reads become zeros, and keys of a page that does not exist
  // NaN.
  __device__ __forceinline__ void copy_keys(const Rows& rows, int start, Range wanted, uint32_t to) const {
    copy(rows, rows.p.k, start, wanted, to, kNan);
  }
  __device__ __forceinline__ void copy_values(const Rows& rows, int start, Range wanted, uint32_t to) const {
    copy(rows, rows.p.v, start, wanted, to, 0);
  }

  // For tokens that only some rows see, once they have arrived. A weight of zero does not hide a NaN among
  // the values, but the mask does hide a NaN score. So the fault moves to the key.
  __device__ __forceinline__ void quarantine(uint32_t keys, uint32_t values) const {
#pragma unroll 2
    for (int i = 0; i < kCount; ++i) {
      const uint32_t offset = place(i);
      const uint4 v = at(values + offset);
      if (Layout::not_finite(v.x) | Layout::not_finite(v.y) | Layout::not_finite(v.z) |
          Layout::not_finite(v.w)) {
        at(values + offset) = {}, at(keys + offset) = {kNan, kNan, kNan, kNan};
      }
    }
  }

 private:
  static constexpr uint32_t kNan = 0xFFFFFFFF;  // in every type
  __device__ __forceinline__ void copy(const Rows& rows, Floats cache, int start, Range wanted, uint32_t to,
                                       uint32_t missing) const {
    const AttentionParams& p = rows.p;
    const uint32_t pitch = p.kv_heads.value * Layout::kTokenBytes;
    const uint64_t policy = ptx::cache_policy(p.queries * p.group.value <= kWarpRows);
    // ptxas 13.0 makes an illegal instruction of a copy that has a policy, if it can keep a part of the
    // shared address in a uniform register. It cannot see through a shuffle.
    const uint32_t own = __shfl_sync(0xFFFFFFFF, to + token * Layout::kTokenBytes, threadIdx.x % 32);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const bool exists = uint32_t(pages[run]) < uint32_t(p.pages);
      const int first = start + token + run * kRun;
      const uint32_t slot = exists ? pages[run] << p.page_shift | (first & ((1 << p.page_shift) - 1)) : 0;
      const uint8_t* from = static_cast<const uint8_t*>(cache.data) + uint64_t{slot} * pitch +
                            (rows.kv_head * Layout::kTokenBytes + 16 * piece);
      if (exists && wanted.covers(first, kRun)) {
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          ptx::copy16(own + (place(run * kRun + i) - token * Layout::kTokenBytes), from + uint64_t{pitch} * i,
                      policy);
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < kRun; ++i, from += pitch) {
        const uint32_t address = to + place(run * kRun + i);
        ptx::copy16(exists, address, from, wanted.has(first + i) ? 16 : 0);
        if (!exists) at(address) = {missing, missing, missing, missing};
      }
    }
    ptx::commit_copies();
  }

  __device__ uint32_t place(int i) const { return Layout::offset(token + i, piece); }
  static __device__ uint4& at(uint32_t address) {
    return *reinterpret_cast<uint4*>(ptx::shared_pointer(address));
  }
};

// Writes a row as fragments of the A operand, `[term][slice][lane]`, and returns what turns its products with
// stored keys into base-2 logits. head_dim / 4 adjacent lanes share a row, or 32 at most.
template <class Layout>
struct QueryRow {
  static constexpr int kLanes = std::min(Layout::kHeadDim / 4, 32), kCount = Layout::kHeadDim / 4 / kLanes;
  uint4 bits[kCount] = {};

  __device__ __forceinline__ void fetch(const Rows& rows, int row) {
    if (row >= rows.count) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int64_t at = rows.index(row) * Layout::kHeadDim + 4 * (threadIdx.x % kLanes + i * kLanes);
      const Floats q = rows.p.q;
      bits[i] =
          q.dtype == Dtype::kE4M3 ? uint4{static_cast<const uint32_t*>(q.data)[at >> 2]} : fetch_four(q, at);
    }
  }

  __device__ __forceinline__ float write(Dtype dtype, float logit_scale, int row, uint32_t fragments) const {
    float4 values[kCount];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float4 v = values[i] = dtype == Dtype::kE4M3
                                       ? widen_pairs<f16>(e4m3_to_f16(bits[i].x), e4m3_to_f16(bits[i].x, 1))
                                       : widen_four(bits[i], dtype);
      largest = fmaxf(fmaxf(largest, fmaxf(fabsf(v.x), fabsf(v.y))), fmaxf(fabsf(v.z), fabsf(v.w)));
    }
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(0xFFFFFFFF, largest, distance));
    // A power of two brings the largest to 2^10, well inside float16's range.
    const int exponent = min(max(bit_cast<int>(largest) >> 23, 32), 254) - 10;
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const float4 v = times(values[i / 2], bit_cast<float>((254 - exponent) << 23));
      const float2 two = i % 2 ? float2{v.z, v.w} : float2{v.x, v.y};
      const int pair = 2 * (threadIdx.x % kLanes + i / 2 * kLanes) + i % 2;
      const int lane = row % 8 * 4 + (Layout::kFp8 ? pair / 2 % 4 : pair % 4),
                second = Layout::kFp8 ? pair % 2 : pair / 4 % 2;
      auto* to = reinterpret_cast<uint32_t*>(
                     ptx::shared_pointer(fragments + pair / 8 * kFragmentBytes + 16 * lane)) +
                 2 * second + row / 8 % 2;
      *to = round_to<typename Layout::Type>(two.x, two.y);
      if constexpr (Layout::kQueryBytes > Layout::kTermBytes)
        to[Layout::kTermBytes / 4] = split_to_bf16(two.x, two.y).low;
    }
    return __fmul_rn(logit_scale, bit_cast<float>(exponent << 23));
  }
};

// A warp writes 16 rows from `first`, and their factors. It returns those of the lane's two rows.
template <class Layout>
__device__ __forceinline__ float2 write_queries(const Rows& rows, int first, float scale, uint32_t fragments,
                                                float* factors) {
  constexpr int kLanes = QueryRow<Layout>::kLanes, kAtOnce = 32 / kLanes, kInFlight = 4;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int row = 0; row < min(kWarpRows, rows.count - first);
       row += kInFlight * kAtOnce) {  // stale bytes in a row reach no other
    QueryRow<Layout> inputs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) inputs[i].fetch(rows, first + row + i * kAtOnce + lane / kLanes);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int own = row + i * kAtOnce + lane / kLanes;
      const float factor = inputs[i].write(rows.p.q.dtype, scale, own, fragments);
      if (lane % kLanes == 0) factors[own] = factor;
    }
  }
  __syncwarp();
  return {factors[lane / 4], factors[lane / 4 + 8]};
}

__device__ __forceinline__ float logit_scale(const AttentionParams& p) {
  return __fmul_rn(__fmul_rn(kLog2E * p.softmax_scale, *p.k_scale), p.q_scale ? *p.q_scale : 1);
}

// 16 rows times `8 * Tiles` keys from `first`.
template <class Layout, int Tiles>
__device__ __forceinline__ void multiply_keys(float4 (&scores)[Tiles], Dtype q, uint32_t fragments,
                                              uint32_t keys, int first) {
  constexpr int kSlices = Layout::kFp8 ? 4 : 2;  // per `ldmatrix`
  const int lane = threadIdx.x % 32;
  const int terms =
      Layout::kQueryBytes > Layout::kTermBytes && (q == Dtype::kF16 || q == Dtype::kF32) ? 2 : 1;
#pragma unroll
  for (float4& tile : scores) tile = {};
#pragma unroll 1
  for (int term = 0; term < terms; ++term, fragments += Layout::kTermBytes) {
#pragma unroll
    for (int load = 0; load < Layout::kSlices / kSlices; ++load) {
      uint32_t a[kSlices][4];
#pragma unroll
      for (int i = 0; i < kSlices; ++i) {
        const uint4 words = reinterpret_cast<const uint4*>(
            ptx::shared_pointer(fragments + (load * kSlices + i) * kFragmentBytes))[lane];
        a[i][0] = words.x, a[i][1] = words.y, a[i][2] = words.z, a[i][3] = words.w;
      }
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        uint32_t b[4];
        ptx::load_matrices(b, keys + (first + 8 * tile) * Layout::kTokenBytes +
                                  Layout::offset(lane % 8, 4 * load + lane / 8));
#pragma unroll
        for (int i = 0; i < kSlices; ++i) {
          if constexpr (Layout::kFp8) {
            ptx::mma<f16>(scores[tile], a[i], e4m3_to_f16(b[i]), e4m3_to_f16(b[i], 1));
          } else {
            ptx::mma<typename Layout::Type>(scores[tile], a[i], b[2 * i], b[2 * i + 1]);
          }
        }
      }
    }
  }
}

// A lane's share of the outputs of 16 rows, in one slice.
template <class Layout>
struct SliceSums {
  float4 tiles[2] = {};

  // Adds a step's weights times the values from `first`.
  __device__ __forceinline__ void add(const uint32_t (&weights)[kStepTokens / 16][4], uint32_t values,
                                      int first, int slice) {
    const int lane = threadIdx.x % 32;
    values += first * Layout::kTokenBytes;
    uint32_t b[4];
#pragma unroll
    for (int i = 0; i < kStepTokens / 16; ++i) {
      const uint32_t from = values + 16 * i * Layout::kTokenBytes;
      if constexpr (Layout::kFp8) {  // a word is two features of two tokens, and the tiles take one feature
                                     // each
        if (i % 2 == 0) ptx::load_matrices_transposed(b, from + Layout::offset(lane, slice));
        const uint32_t low = permute(b[i % 2 * 2], 0, 0x3120), high = permute(b[i % 2 * 2 + 1], 0, 0x3120);
        ptx::mma<f16>(tiles[0], weights[i], e4m3_to_f16(low), e4m3_to_f16(high));
        ptx::mma<f16>(tiles[1], weights[i], e4m3_to_f16(low, 1), e4m3_to_f16(high, 1));
      } else {
        ptx::load_matrices_transposed(b, from + Layout::offset(lane % 16, 2 * slice + lane / 16));
        ptx::mma<typename Layout::Type>(tiles[0], weights[i], b[0], b[1]);
        ptx::mma<typename Layout::Type>(tiles[1], weights[i], b[2], b[3]);
      }
    }
  }

  // The features at `Layout::feature(which)`, of the lane's first or second row.
  __device__ __forceinline__ float2 pair(int row, int which) const {
    const auto of = [&](int tile, int column) {
      const float4 t = tiles[tile];
      return row ? (column ? t.w : t.z) : (column ? t.y : t.x);
    };
    return Layout::kFp8 ? float2{of(0, which), of(1, which)} : float2{of(which, 0), of(which, 1)};
  }
};

}  // namespace jax_nvfp4
