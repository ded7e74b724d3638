// From fragments of finished sums to the output: the global scale, the bias, SwiGLU or the residual, one
// rounding.
//
// A lane's share of a fragment is (n, column), (n, column + 1), (n + 1, column), (n + 1, column + 1).
#pragma once

#include "arrays.cuh"
#include "plan.h"
#include "ptx.cuh"

namespace jax_nvfp4 {

// `factors` are those of the lane's two outputs.
__device__ __forceinline__ void add_scaled(float4& sums, float4 group, float2 factors) {
  sums = times_plus(group, {factors.x, factors.x, factors.y, factors.y}, sums);
}

constexpr float kNothing = -0.0f;  // which changes no number that it is added to

// Adds the segments' sums, `stride` apart in shared memory, left to right. Every kernel must, or a row's bits
// would depend on the kernel.
__device__ __forceinline__ float4 add_segments(uint32_t address, int stride, int segments) {
  constexpr int kInFlight = 4;
  float4 total = {kNothing, kNothing, kNothing, kNothing};
#pragma unroll 1
  do {
    float4 sums[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      sums[i] = {kNothing, kNothing, kNothing, kNothing};
      if (i == 0 || i < segments)
        sums[i] = *reinterpret_cast<const float4*>(ptx::shared_pointer(address + i * stride));
    }
#pragma unroll
    for (const float4& one : sums) total = add(total, one);
    address += kInFlight * stride, segments -= kInFlight;
  } while (segments > 0);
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

// The columns of a CTA.
struct Columns {
  int first, end;

  __device__ Columns(const Params& p, int block)
      : first(block * p.span), end(min(first + p.span, p.columns)) {}
};

// What a lane's two outputs, `n` and `n + 1`, are multiplied by and added to.
struct Outputs {
  float scale[2], bias[2] = {};

  __device__ __forceinline__ Outputs(const Params& p, int n) {
    const uint32_t at[] = {min(uint32_t(n), p.n - 1u), min(n + 1u, p.n - 1u)};
    const uint32_t per_output = p.w.scale_per_output;
    scale[0] = p.w.scale[at[0] * per_output], scale[1] = p.w.scale[at[1] * per_output];
    if (p.bias) bias[0] = load_one(p.bias, at[0]), bias[1] = load_one(p.bias, at[1]);
  }

  __device__ __forceinline__ float2 apply(float2 sums, float lift) const {
    return {fmaf(__fmul_rn(sums.x, lift), scale[0], bias[0]),
            fmaf(__fmul_rn(sums.y, lift), scale[1], bias[1])};
  }
};

__device__ __forceinline__ float swiglu(float2 gate_up) {
  const float sigmoid = ptx::reciprocal(__fadd_rn(1, ptx::exp2(__fmul_rn(-kLog2E, gate_up.x))));
  return __fmul_rn(__fmul_rn(gate_up.x, sigmoid), gate_up.y);
}

// Where a lane's share of `Count` adjacent fragments goes. A small call ends in one warp's chain of dependent
// instructions, so all that does not need the sums is in the constructor, which can run before they exist.
template <int Count>
class Destination {
 public:
  __device__ __forceinline__ Destination(const Params& p, int n, int column, int end) : both_(n + 1 < p.n) {
    const int pitch = p.n >> p.swiglu, shift = p.out.dtype == Dtype::kF32 ? 2 : 1;
    const int64_t offset = (int64_t{column >> p.paired} * pitch + (n >> p.swiglu)) << shift;
    first_ = static_cast<uint8_t*>(p.out.data) + offset;
    pitch_ = uint32_t(pitch) << shift;
    rows_ = n < p.n ? end - column : 0;
#pragma unroll
    for (float2& one : addend_) one = {kNothing, kNothing};
    if (p.residual) fetch_residual(p, static_cast<const uint8_t*>(p.residual) + offset);
    ptx::keep(first_), ptx::hold(pitch_), ptx::hold(rows_);
  }

  __device__ __forceinline__ void store(const Params& p, const Outputs& outputs, const float4 (&sums)[Count],
                                        float lift) const {
    float2 values[2 * Count];
#pragma unroll
    for (int i = 0; i < 2 * Count; ++i) {
      const float4 s = sums[i / 2];
      const float2 sum = i % 2      ? float2{s.y, s.w}
                         : p.paired ? float2{__fadd_rn(s.x, s.y), __fadd_rn(s.z, s.w)}
                                    : float2{s.x, s.z};
      const float2 value = outputs.apply(sum, lift);
      values[i] = {__fadd_rn(value.x, addend_[i].x), __fadd_rn(value.y, addend_[i].y)};
    }
    const bool wide = p.out.dtype == Dtype::kF32;
    if (!p.singly) {
#pragma unroll
      for (int i = 0; i < 2 * Count; ++i) {
        ptx::store_if(exists(p, i) && !wide, first_ + offset(p, i),
                      round_pair(values[i].x, values[i].y, p.out.dtype));
        ptx::store_if(exists(p, i) && wide, first_ + offset(p, i), values[i]);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * Count && p.swiglu; ++i) values[i].x = swiglu(values[i]);
#pragma unroll 1
    for (int which = 0; which < 1 + (both_ && !p.swiglu); ++which) {
#pragma unroll
      for (int i = 0; i < 2 * Count; ++i) {
        const float value = which ? values[i].y : values[i].x;
        ptx::store_if(exists(p, i) && !wide, first_ + offset(p, i) + 2 * which,
                      uint16_t(round_pair(value, 0, p.out.dtype)));
        ptx::store_if(exists(p, i) && wide, first_ + offset(p, i) + 4 * which, bit_cast<uint32_t>(value));
      }
    }
  }

 private:
  // Of the lane's `i`th column.
  __device__ bool exists(const Params& p, int i) const {
    return i / 2 * 8 + i % 2 < rows_ && !(i % 2 && p.paired);
  }
  __device__ uint64_t offset(const Params& p, int i) const {
    return uint64_t{pitch_} * uint32_t((i / 2 * 8 >> p.paired) + i % 2);
  }

  __device__ __forceinline__ void fetch_residual(const Params& p, const uint8_t* from) {
    uint2 bits[2 * Count] = {};
#pragma unroll
    for (int i = 0; i < 2 * Count; ++i) {
      const Floats row = {const_cast<uint8_t*>(from + offset(p, i)), p.out.dtype};
      if (exists(p, i)) bits[i] = {fetch_one(row, 0), fetch_one(row, both_)};
    }
#pragma unroll
    for (int i = 0; i < 2 * Count; ++i)
      addend_[i] = {widen_one(bits[i].x, p.out.dtype), widen_one(bits[i].y, p.out.dtype)};
  }

  uint8_t* first_;
  uint32_t pitch_;  // in bytes
  int rows_;        // columns from the lane's first to the CTA's end
  bool both_;
  float2 addend_[2 * Count];
};

// Stores all of a warp's fragments.
template <int Count>
__device__ __forceinline__ void store_all(const Params& p, const Outputs& outputs, int n, Columns columns,
                                          const float4 (&sums)[Count], float lift) {
  constexpr int kGroup = Count % 4 == 0 ? 4 : Count % 2 == 0 ? 2 : 1;
  for_groups<kGroup>(sums, ceil_div(columns.end - columns.first, 8), [&](const auto& group, int first) {
    Destination<kGroup>(p, n, columns.first + 8 * first + threadIdx.x % 4 * 2, columns.end)
        .store(p, outputs, group, lift);
  });
}

}  // namespace jax_nvfp4
