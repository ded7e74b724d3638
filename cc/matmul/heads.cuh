// `fused_qkv`'s epilogue: RMSNorm, RoPE, the division by a scale, and the store to Q or the cache.
//
// A thread has four features of a head's first half and the four that RoPE pairs them with, so head_dim / 8
// adjacent lanes have one head of one row. Every kernel ends this way, which gives them all the same bits.
#pragma once

#include "matmul/epilogue.cuh"
#include "ptx.cuh"

namespace jax_nvfp4 {

struct NoHeads {};

template <bool Fused>
using HeadsIf = std::conditional_t<Fused, Heads, NoHeads>;

// Where a block's first chunk lies. Q, K and V may be three weights.
template <class MaybeHeads>
__device__ __forceinline__ const uint8_t* block_address(const Params& p, const MaybeHeads& heads, int block,
                                                        int chunks, int block_bytes) {
  const uint8_t* packed = p.w.packed;
  if constexpr (std::is_same_v<MaybeHeads, Heads>) {
    const int kind = heads.kind_of(block * kBlockN);
    packed = heads.w[kind].packed, block -= heads.first[kind] / kBlockN;
  }
  return packed + uint64_t{uint32_t(block * chunks)} * block_bytes;
}

class HeadSlice {
 public:
  // What differs from row to row.
  struct Row {
    uint4 cos, sin;
    int64_t slot;
    int index;  // negative where there is no such row
  };

  // Slices are numbered through all heads. One past the last head stores nothing.
  __device__ __forceinline__ HeadSlice(const Heads& heads, int slice)
      : heads_(heads),
        half_(heads.head_dim / 2),
        feature_(4 * slice & (half_ - 1)),
        exists_(8 * slice < heads.first[3]),
        output_((exists_ ? 8 * slice & -heads.head_dim : 0) + feature_),
        kind_(heads.kind_of(output_)) {
    const Floats gain = heads.gain[kind_];
    if (gain) gain_[0] = fetch_four(gain, feature_), gain_[1] = fetch_four(gain, feature_ + half_);
    if (heads.divisor[kind_]) divisor_ = *heads.divisor[kind_];
  }

  __device__ int kind() const { return kind_; }
  __device__ int output(int half) const { return output_ + half * half_; }
  __device__ int output_in_kind(int half) const { return output(half) - heads_.first[kind_]; }

  __device__ __forceinline__ Row fetch(int row, bool exists) const {
    Row result = {{}, {}, row, exists && exists_ ? row : -1};
    if (result.index < 0) return result;
    if (heads_.cos && kind_ < 2) {
      result.cos = fetch_four(heads_.cos, int64_t{row} * half_ + feature_);
      result.sin = fetch_four(heads_.sin, int64_t{row} * half_ + feature_);
    }
    if (kind_ > 0) {
      result.slot = heads_.slot_bytes == 8 ? static_cast<const int64_t*>(heads_.slots)[row]
                                           : static_cast<const int32_t*>(heads_.slots)[row];
    }
    return result;
  }

  // Whole warps call this.
  __device__ __forceinline__ void finish(const Row& row, float4 low, float4 high) const {
    const float squares = sum_over_lanes(add_squares(add_squares(0, low), high), half_ / 4);
    if (const Floats gain = heads_.gain[kind_]) {
      const float factor = rsqrtf(fmaf(squares, __frcp_rn(heads_.head_dim), heads_.eps));
      low = times(times(low, factor), widen_four(gain_[0], gain.dtype));
      high = times(times(high, factor), widen_four(gain_[1], gain.dtype));
    }
    if (heads_.cos && kind_ < 2) {
      const float4 cos = widen_four(row.cos, heads_.cos.dtype), sin = widen_four(row.sin, heads_.sin.dtype);
      const float4 turned = times_plus(low, cos, times(times(high, sin), -1));
      high = times_plus(high, cos, times(low, sin)), low = turned;
    }
    if (row.index < 0 || (kind_ > 0 && uint64_t(row.slot) >= uint64_t(heads_.capacity))) return;
    const int64_t at = row.slot * (heads_.first[kind_ + 1] - heads_.first[kind_]) + output_in_kind(0);
    const float inverse = __frcp_rn(divisor_);
    store_four(heads_.out[kind_], at, times(low, inverse));
    store_four(heads_.out[kind_], at + half_, times(high, inverse));
  }

 private:
  const Heads& heads_;
  const int half_, feature_;
  const bool exists_;
  const int output_, kind_;
  uint4 gain_[2] = {};
  float divisor_ = 1;
};

// A slice that takes a matmul's sums from shared memory. There, a pair of columns is a line of `line_bytes`,
// which holds the lanes' shares of fragments in the order of their outputs.
class StagedSlice : public HeadSlice {
 public:
  __device__ __forceinline__ StagedSlice(const Params& p, const Heads& heads, int slice)
      : HeadSlice(heads, slice), p_(p) {
    const Matrix& w = heads.w[kind()];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (w.scale_per_output) {
        scale_[half] = *reinterpret_cast<const float4*>(w.scale + output_in_kind(half));
      } else {
        scale_[half] = {*w.scale, *w.scale, *w.scale, *w.scale};
      }
      if (p.bias) bias_[half] = fetch_four(p.bias, output(half));
    }
  }

  __device__ __forceinline__ Row fetch_column(int column, bool wanted = true) const {
    return fetch(column >> p_.paired, wanted && column < p_.columns && !(p_.paired && column % 2));
  }

  // `line(segment)` is the shared address of the column's line, which starts at the output `first_output`.
  template <class Line>
  __device__ __forceinline__ void finish_column(const Row& row, int column, int first_output, int segments,
                                                float lift, Line line) const {
    float4 halves[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int offset = 8 * max(output(half) - first_output, 0);
      const auto shares = [&](int segment, int i) {
        return *reinterpret_cast<const float4*>(ptx::shared_pointer(line(segment) + offset + 16 * i));
      };
      float4 a = shares(0, 0), b = shares(0, 1);
#pragma unroll 2
      for (int segment = 1; segment < segments; ++segment)
        a = add(a, shares(segment, 0)), b = add(b, shares(segment, 1));
      const float4 even = {a.x, a.z, b.x, b.z}, odd = {a.y, a.w, b.y, b.w};
      const float4 sums = p_.paired ? add(even, odd) : column % 2 ? odd : even;
      halves[half] = times_plus(times(sums, lift), scale_[half], widen_four(bias_[half], p_.bias.dtype));
    }
    finish(row, halves[0], halves[1]);
  }

 private:
  const Params& p_;
  float4 scale_[2];
  uint4 bias_[2] = {};
};

// Starts a slice's own operands on their way from memory, without holding registers for them.
__device__ __forceinline__ void warm_slice(const Params& p, const Heads& heads, int output) {
  const int kind = heads.kind_of(output);
  ptx::touch(heads.w[kind].scale + heads.w[kind].scale_per_output * (output - heads.first[kind]));
  if (heads.divisor[kind]) ptx::touch(heads.divisor[kind]);
  if (heads.gain[kind]) ptx::touch(heads.gain[kind].from(output & (heads.head_dim - 1)).data);
  if (p.bias) ptx::touch(p.bias.from(output).data);
}

}  // namespace jax_nvfp4
