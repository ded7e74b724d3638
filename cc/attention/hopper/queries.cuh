// A tile's queries, from global memory to the A operand in shared memory. They get the scaling, the rounding
// and the order of features that `QueryRow` gives them.
#pragma once

#include "attention/hopper/tiling.cuh"
#include "attention/queries.cuh"

namespace jax_nvfp4::hopper_prefill {

// Eight adjacent lanes share a row, and take four features at a time.
constexpr int kLanesPerQuery = 8;

// A lane's features of some rows. The dtype is a constant here, so that no branch keeps the loads apart.
template <Dtype QDtype, int Count, int Fetches>
__device__ __forceinline__ void load_features(void* q, const int64_t (&starts)[Count],
                                              float4 (&values)[Count][Fetches]) {
#pragma unroll
  for (int i = 0; i < Count * Fetches; ++i) {
    const Floats row = Floats{q, QDtype}.from(starts[i / Fetches]);
    const int four = i % Fetches * kLanesPerQuery;
    if constexpr (QDtype == Dtype::kE4M3) {
      const uint32_t word = static_cast<const uint32_t*>(row.data)[four];
      values[i / Fetches][i % Fetches] = widen_pairs<f16>(e4m3_to_f16(word), e4m3_to_f16(word, 1));
    } else {
      values[i / Fetches][i % Fetches] = widen_four(fetch_four(row, 4 * four), QDtype);
    }
  }
}

// Where a lane's first pair of a row's features goes. A slice is two pieces of four pairs. For E4M3 keys, the
// even pairs go to the first and the odd ones to the second.
template <class T>
__device__ __forceinline__ uint32_t first_place(uint32_t row, uint32_t lane) {
  if constexpr (T::Layout::kFp8) return Swizzled<T::kRows>::offset(row, lane / 4 * 2) + lane % 4 * 4;
  return Swizzled<T::kRows>::offset(row, lane / 2) + lane % 2 * 8;
}

// Writes a lane's share of a row's part, and returns the power of two that it was divided by. `place` is its
// `first_place` from `to`.
template <class T, int Fetches>
__device__ __forceinline__ float write_query(const float4 (&values)[Fetches], uint8_t* to, uint32_t place) {
  using Layout = typename T::Layout;
  float largest = 0;
#pragma unroll
  for (const float4& v : values) {
    largest = fmaxf(fmaxf(largest, fmaxf(fabsf(v.x), fabsf(v.y))), fmaxf(fabsf(v.z), fabsf(v.w)));
  }
#pragma unroll
  for (int distance = 1; distance < kLanesPerQuery; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(ptx::kAllLanes, largest, distance));
  }
  const auto [power, inverse] = query_scaling(largest);

  // Each fetch is four pieces further, so a block has two.
#pragma unroll
  for (int i = 0; i < Fetches; ++i) {
    const float4 v = times(values[i], inverse);
    const auto write_pairs = [&](int term, uint32_t first, uint32_t second) {
      uint8_t* const block = to + term * Memory<T>::kQueryTermBytes + i / 2 * Swizzled<T::kRows>::kBlockBytes;
      const uint32_t at = place ^ Swizzled<T::kRows>::offset(0, i % 2 * 4);
      if constexpr (Layout::kFp8) {
        *reinterpret_cast<uint32_t*>(block + at) = first;
        *reinterpret_cast<uint32_t*>(block + (at ^ Swizzled<T::kRows>::offset(0, 1))) = second;
      } else {
        *reinterpret_cast<uint2*>(block + at) = {first, second};
      }
    };
    write_pairs(0, round_to<typename Layout::Type>(v.x, v.y), round_to<typename Layout::Type>(v.z, v.w));
    if constexpr (T::kQueryTerms == 2)
      write_pairs(1, split_to_bf16(v.x, v.y).low, split_to_bf16(v.z, v.w).low);
  }
  return power;
}

// By a crew, for its own rows. Rows that do not exist repeat the last one.
template <class T>
__device__ __forceinline__ void write_queries(const Rows& rows, Crew<T> crew, Memory<T>& memory) {
  using Layout = typename T::Layout;
  constexpr int kRowsAtOnce = Crew<T>::kThreads / kLanesPerQuery, kOwnRows = kConsumerRows / kRowsAtOnce;
  constexpr int kFetches = Layout::kFeatures / 4 / kLanesPerQuery;
  uint32_t thread = threadIdx.x % Crew<T>::kThreads;
  ptx::pin(thread);  // or all that follows from it would be kept in registers from tile to tile
  const int first_row = crew.first_row() + thread / kLanesPerQuery, lane = thread % kLanesPerQuery;
  const Floats q = rows.p.q;
  const float scale = logit_scale(rows.p);
#pragma unroll 1
  for (int part = 0; part < Layout::kParts; ++part) {
    int64_t starts[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = min(first_row + i * kRowsAtOnce, rows.count - 1);
      starts[i] = rows.head(row) * T::kHeadDim + part * Layout::kFeatures + 4 * lane;
    }
    float4 values[kOwnRows][kFetches];
    if (q.dtype == Dtype::kBf16) {
      load_features<Dtype::kBf16>(q.data, starts, values);
    } else if (q.dtype == Dtype::kF16) {
      load_features<Dtype::kF16>(q.data, starts, values);
    } else if (q.dtype == Dtype::kF32) {
      load_features<Dtype::kF32>(q.data, starts, values);
    } else {
      load_features<Dtype::kE4M3>(q.data, starts, values);
    }
    float powers[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      uint8_t* const to = memory.queries[0] + Swizzled<T::kRows>::offset(i * kRowsAtOnce, 0) +
                          part * Swizzled<T::kRows>::offset(0, 2 * Layout::kSlices);
      powers[i] = write_query<T>(values[i], to, first_place<T>(first_row, lane));
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (lane == 0) memory.factors[part][first_row + i * kRowsAtOnce] = __fmul_rn(scale, powers[i]);
    }
  }
  ptx::fence_proxy_async();
  crew.sync();
}

}  // namespace jax_nvfp4::hopper_prefill
