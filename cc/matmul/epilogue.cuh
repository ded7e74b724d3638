// From fragments of finished sums to the output: the global scale, the bias, SwiGLU or the residual, one
// rounding.
//
// A lane's share of a fragment is (n, column), (n, column + 1), (n + 1, column), (n + 1, column + 1).
#pragma once

#include "arrays.cuh"
#include "plan.h"

namespace jax_nvfp4 {

// `factors` are those of the lane's two outputs.
__device__ __forceinline__ void add_scaled(float4& sums, float4 group, float2 factors) {
  sums = times_plus(group, {factors.x, factors.x, factors.y, factors.y}, sums);
}

// Adds the segments' sums left to right. Every kernel must, or a row's bits would depend on the kernel.
template <class Address>
__device__ __forceinline__ float4 add_segments(int segments, Address address) {
  constexpr int kInFlight = 4;
  float4 total = {-0.0f, -0.0f, -0.0f, -0.0f};  // which changes no number that is added to it
#pragma unroll 1
  for (int first = 0; first < segments; first += kInFlight) {
    float4 sums[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      sums[i] = *reinterpret_cast<const float4*>(address(min(first + i, segments - 1)));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < segments) total = add(total, sums[i]);
    }
  }
  return total;
}

// Calls `use(group, first)` for each group of `Size` fragments from a loop, so that its code is there only
// once.
template <int Size, int Count, class Use>
__device__ __forceinline__ void for_groups(const float4 (&sums)[Count], int wanted, Use use) {
  static_assert(Count % Size == 0);
#pragma unroll 1
  for (int first = 0; first < (Count == Size ? 1 : min(wanted, Count)); first += Size) {
    float4 group[Size];
#pragma unroll
    for (int f = 0; f < Count; ++f) {  // registers have no indices
      if (f < Size || first == f / Size * Size) group[f % Size] = sums[f];
    }
    use(group, first);
  }
}

// A lane's two outputs, `n` and `n + 1`.
struct Outputs {
  float scale[2];
  uint32_t bias[2];

  // Call before the main loop, since a miss after it would add a trip to memory. Nothing here waits for it.
  __device__ __forceinline__ void fetch(const Params& p, int n) {
    const uint32_t at[] = {min(uint32_t(n), p.n - 1u), min(n + 1u, p.n - 1u)};
    const uint32_t per_output = p.w.scale_per_output;
    scale[0] = p.w.scale[at[0] * per_output], scale[1] = p.w.scale[at[1] * per_output];
    bias[0] = bias[1] = 0;
    if (!p.bias) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      bias[i] = p.bias.dtype == Dtype::kF32 ? static_cast<const uint32_t*>(p.bias.data)[at[i]]
                                            : static_cast<const uint16_t*>(p.bias.data)[at[i]];
    }
  }

  // Call after it: makes `bias` the bits of a float32.
  __device__ __forceinline__ void widen(const Params& p) {
#pragma unroll
    for (uint32_t& bits : bias) bits = bit_cast<uint32_t>(widen_four({bits}, p.bias.dtype).x);
  }

  // Stores adjacent fragments.
  template <int Count>
  __device__ __forceinline__ void store(const Params& p, int n, int column, const float4 (&sums)[Count],
                                        float lift) const {
    const int pitch = p.n >> p.swiglu;
    Row rows[2 * Count];
#pragma unroll
    for (int i = 0; i < 2 * Count; ++i) {
      const float4 s = sums[i / 2];
      const float2 sum = i % 2      ? float2{s.y, s.w}
                         : p.paired ? float2{__fadd_rn(s.x, s.y), __fadd_rn(s.z, s.w)}
                                    : float2{s.x, s.z};
      const int own = column + i / 2 * 8 + i % 2;
      rows[i] = {fmaf(__fmul_rn(sum.x, lift), scale[0], bit_cast<float>(bias[0])),
                 fmaf(__fmul_rn(sum.y, lift), scale[1], bit_cast<float>(bias[1])),
                 int64_t{own >> p.paired} * pitch + (n >> p.swiglu),
                 n < p.n && own < p.columns && !(i % 2 && p.paired)};
    }
    // With an odd N, every other row is misaligned.
    p.swiglu || p.n % 2 ? store_singly(p, n, rows) : store_pairs(p, rows);
  }

 private:
  struct Row {
    float first, second;
    int64_t at;
    bool exists;
  };

  template <int Count>
  static __device__ __forceinline__ void store_pairs(const Params& p, Row (&rows)[Count]) {
    const bool wide = p.out.dtype == Dtype::kF32;
    if (p.residual) {
      uint2 bits[Count] = {};
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if (rows[i].exists && wide) bits[i] = static_cast<const uint2*>(p.residual)[rows[i].at >> 1];
        if (rows[i].exists && !wide) bits[i].x = static_cast<const uint32_t*>(p.residual)[rows[i].at >> 1];
      }
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const float4 old = widen_four({bits[i].x, bits[i].y}, p.out.dtype);
        rows[i].first = __fadd_rn(rows[i].first, old.x), rows[i].second = __fadd_rn(rows[i].second, old.y);
      }
    }
#pragma unroll
    for (const Row& row : rows) {
      const uint32_t pair = round_pair(row.first, row.second, p.out.dtype);
      if (row.exists && !wide) static_cast<uint32_t*>(p.out.data)[row.at >> 1] = pair;
      if (row.exists && wide) static_cast<float2*>(p.out.data)[row.at >> 1] = {row.first, row.second};
    }
  }

  template <int Count>
  static __device__ __forceinline__ void store_singly(const Params& p, int n, const Row (&rows)[Count]) {
    if (p.swiglu) {
#pragma unroll
      for (const Row& row : rows) {
        const float value = __fmul_rn(__fdividef(row.first, __fadd_rn(1, __expf(-row.first))), row.second);
        if (row.exists) store_one(p.out, row.at, value);
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < 2 && n + i < p.n; ++i) {
#pragma unroll
      for (const Row& row : rows) {
        float value = i ? row.second : row.first;
        if (!row.exists) continue;
        if (p.residual) {
          const uint32_t bits = p.out.dtype == Dtype::kF32
                                    ? static_cast<const uint32_t*>(p.residual)[row.at + i]
                                    : static_cast<const uint16_t*>(p.residual)[row.at + i];
          value = __fadd_rn(value, widen_four({bits}, p.out.dtype).x);
        }
        store_one(p.out, row.at + i, value);
      }
    }
  }
};

// Stores a warp's fragments, of which the first begins at `first_column`.
template <int Count>
__device__ __forceinline__ void store_all(const Params& p, const Outputs& outputs, int n, int first_column,
                                          const float4 (&sums)[Count], float lift) {
  for_groups<(Count < 4 ? Count : 4)>(
      sums, ceil_div(p.columns - first_column, 8), [&](const auto& group, int first) {
        outputs.store(p, n, first_column + 8 * first + threadIdx.x % 4 * 2, group, lift);
      });
}

}  // namespace jax_nvfp4
