// A CTA's queries, from global memory to the A operand in shared memory. They get the scaling, the rounding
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

// Writes a row's part, and returns the power of two that it was divided by.
template <class T, int Fetches>
__device__ __forceinline__ float write_query(const float4 (&values)[Fetches], int row, int part,
                                             Memory<T>& memory) {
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

  // A slice is two pieces of four pairs. For E4M3 keys, the even pairs go to the first and the odd ones to
  // the second.
#pragma unroll
  for (int i = 0; i < 2 * Fetches; ++i) {
    const float4 v = times(values[i / 2], inverse);
    const float2 two = i % 2 ? float2{v.z, v.w} : float2{v.x, v.y};
    const uint32_t pair = 2 * (threadIdx.x % kLanesPerQuery + i / 2 * kLanesPerQuery) + i % 2;
    const uint32_t piece = 2 * (part * Layout::kSlices + pair / 8) + (Layout::kFp8 ? pair % 2 : pair / 4 % 2);
    const uint32_t at = Swizzled<T::kRows>::offset(row, piece) + 4 * (Layout::kFp8 ? pair / 2 % 4 : pair % 4);
    *reinterpret_cast<uint32_t*>(memory.queries[0] + at) = round_to<typename Layout::Type>(two.x, two.y);
    if constexpr (T::kQueryTerms == 2) {
      *reinterpret_cast<uint32_t*>(memory.queries[1] + at) = split_to_bf16(two.x, two.y).low;
    }
  }
  return power;
}

// By all the consumers' threads. Rows that do not exist repeat the last one.
template <class T>
__device__ __forceinline__ void write_queries(const Rows& rows, float scale, Memory<T>& memory) {
  using Layout = typename T::Layout;
  constexpr int kRowsAtOnce = 128 * T::kConsumers / kLanesPerQuery, kOwnRows = T::kRows / kRowsAtOnce;
  constexpr int kFetches = Layout::kFeatures / 4 / kLanesPerQuery;
  const int first_row = threadIdx.x / kLanesPerQuery, lane = threadIdx.x % kLanesPerQuery;
  const Floats q = rows.p.q;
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
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = first_row + i * kRowsAtOnce;
      const float power = write_query(values[i], row, part, memory);
      if (lane == 0) memory.factors[part][row] = __fmul_rn(scale, power);
    }
  }
}

}  // namespace jax_nvfp4::hopper_prefill
