// Attention's two products for a warp's 16 rows: the scores S = Q K^T, and the outputs O = P V. Keys and
// values are the B operand, and whoever uses them converts them from E4M3.
#pragma once

#include "attention/cache.cuh"
#include "device/mma.cuh"

namespace jax_nvfp4 {

// A step's unnormalized probabilities, P.
template <class Layout>
using StepProbabilities = FragA[Layout::kStep / 16];

// The scores of `8 * Tiles` keys from `first`. `queries` and `keys` are shared addresses.
template <class Layout, int Tiles>
__device__ __forceinline__ void multiply_keys(FragC (&scores)[Tiles], Dtype q_dtype, uint32_t queries,
                                              uint32_t keys, int first) {
  constexpr int kSlicesPerLoad = Layout::kFp8 ? 4 : 2;  // of one `ldmatrix`
  const int lane = threadIdx.x % 32;
  const bool has_low_term = Layout::kQueryTerms == 2 && (q_dtype == Dtype::kF16 || q_dtype == Dtype::kF32);
#pragma unroll
  for (FragC& tile : scores) tile = {};
#pragma unroll 1
  for (int term = 0; term < (has_low_term ? 2 : 1); ++term, queries += Layout::kQueryTermBytes) {
#pragma unroll
    for (int load = 0; load < Layout::kSlices / kSlicesPerLoad; ++load) {
      FragA q[kSlicesPerLoad];
#pragma unroll
      for (int i = 0; i < kSlicesPerLoad; ++i) {
        const uint4* fragment =
            &ptx::shared_as<const uint4>(queries + (load * kSlicesPerLoad + i) * kFragmentBytes);
        assign(q[i], fragment[lane]);
      }
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        uint32_t k[4];
        ptx::ldmatrix(k, keys + (first + 8 * tile) * Layout::kTokenBytes +
                             Layout::offset(lane % 8, 4 * load + lane / 8));
#pragma unroll
        for (int i = 0; i < kSlicesPerLoad; ++i) {
          if constexpr (Layout::kFp8) {
            ptx::mma<f16>(scores[tile], q[i], e4m3_to_f16(k[i]), e4m3_to_f16(k[i], 1));
          } else {
            ptx::mma<typename Layout::Type>(scores[tile], q[i], k[2 * i], k[2 * i + 1]);
          }
        }
      }
    }
  }
}

// A lane's share of the unnormalized outputs, in one slice of the features.
template <class Layout>
struct OutputSlice {
  FragC tiles[2] = {};

  // Adds a step's P V, for the values from `first`.
  __device__ __forceinline__ void add(const StepProbabilities<Layout>& p, uint32_t values, int first,
                                      int slice) {
    const int lane = threadIdx.x % 32;
    values += first * Layout::kTokenBytes;
    uint32_t v[4];
#pragma unroll
    for (int i = 0; i < Layout::kStep / 16; ++i) {
      const uint32_t from = values + 16 * i * Layout::kTokenBytes;
      if constexpr (Layout::kFp8) {
        // `ldmatrix` transposes pairs of bytes, so a word is two features of two tokens, and one load has 32
        // tokens. The permutation gathers each feature's two tokens. The tiles take the even and the odd
        // features.
        if (i % 2 == 0) ptx::ldmatrix_transposed(v, from + Layout::offset(lane, slice));
        const uint32_t low = permute(v[i % 2 * 2], 0, 0x3120), high = permute(v[i % 2 * 2 + 1], 0, 0x3120);
        ptx::mma<f16>(tiles[0], p[i], e4m3_to_f16(low), e4m3_to_f16(high));
        ptx::mma<f16>(tiles[1], p[i], e4m3_to_f16(low, 1), e4m3_to_f16(high, 1));
      } else {
        ptx::ldmatrix_transposed(v, from + Layout::offset(lane % 16, 2 * slice + lane / 16));
        ptx::mma<typename Layout::Type>(tiles[0], p[i], v[0], v[1]);
        ptx::mma<typename Layout::Type>(tiles[1], p[i], v[2], v[3]);
      }
    }
  }

  __device__ __forceinline__ void rescale(float4 factors) {
    for (FragC& tile : tiles) tile = times(tile, factors);
  }

  // The two features at `Layout::feature(which)`, in the lane's first or second row.
  __device__ __forceinline__ float2 pair(int row, int which) const {
    const auto element = [&](int tile, int column) {
      const FragC c = tiles[tile];
      const float2 in_row = row ? float2{c.z, c.w} : float2{c.x, c.y};
      return column ? in_row.y : in_row.x;
    };
    if constexpr (Layout::kFp8) return {element(0, which), element(1, which)};
    return {element(which, 0), element(which, 1)};
  }

  __device__ __forceinline__ void set_pair(int row, int which, float2 values) {
    const auto element = [&](int tile, int column) -> float& {
      FragC& c = tiles[tile];
      if (row) return column ? c.w : c.z;
      return column ? c.y : c.x;
    };
    (Layout::kFp8 ? element(0, which) : element(which, 0)) = values.x;
    (Layout::kFp8 ? element(1, which) : element(which, 1)) = values.y;
  }
};

}  // namespace jax_nvfp4
