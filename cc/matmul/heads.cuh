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
    int64_t slot;  // or the row itself, for Q; negative where there is none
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
    uint4 bits[2] = {};
    if (gain) bits[0] = fetch_four(gain, feature_), bits[1] = fetch_four(gain, feature_ + half_);
    const float divisor = heads.divisor[kind_] ? *heads.divisor[kind_] : 1;
    out_ = heads.out[kind_].from(output_in_kind(0));
    pitch_ = (heads.first[kind_ + 1] - heads.first[kind_]) * bytes_of(out_.dtype);
    normalizes_ = bool(gain), turns_ = heads.cos && kind_ < 2;
    gain_[0] = widen_four(bits[0], gain.dtype), gain_[1] = widen_four(bits[1], gain.dtype);
    inverse_ = __frcp_rn(divisor);
  }

  __device__ int kind() const { return kind_; }
  __device__ int output(int half) const { return output_ + half * half_; }
  __device__ int output_in_kind(int half) const { return output(half) - heads_.first[kind_]; }

  __device__ __forceinline__ Row fetch(int row, bool exists) const {
    Row result = {{}, {}, exists && exists_ ? row : -1};
    if (result.slot < 0) return result;
    const uint32_t at = row * half_ + feature_;
    if (turns_) result.cos = fetch_four(heads_.cos, at), result.sin = fetch_four(heads_.sin, at);
    if (kind_ > 0) {
      result.slot = heads_.slot_bytes == 8 ? static_cast<const int64_t*>(heads_.slots)[row]
                                           : static_cast<const int32_t*>(heads_.slots)[row];
    }
    return result;
  }

  // Whole warps call this. Rows go together, so that their chains of dependent instructions overlap.
  template <int Count>
  __device__ __forceinline__ void finish(const Row (&rows)[Count], float4 (&values)[Count][2]) const {
    float squares[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i)
      squares[i] = __fadd_rn(add_squares(0, values[i][0]), add_squares(0, values[i][1]));
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
#pragma unroll
      for (int i = 0; i < Count && (distance < 8 || 4 * distance < half_); ++i) {
        squares[i] = __fadd_rn(squares[i], __shfl_xor_sync(0xFFFFFFFF, squares[i], distance));
      }
    }
#pragma unroll
    for (int i = 0; i < Count && normalizes_; ++i) {
      const float factor = ptx::inverse_root(fmaf(squares[i], heads_.mean, heads_.eps));
      values[i][0] = times(times(values[i][0], factor), gain_[0]),
      values[i][1] = times(times(values[i][1], factor), gain_[1]);
    }
#pragma unroll
    for (int i = 0; i < Count && turns_; ++i) {
      const float4 cos = widen_four(rows[i].cos, heads_.cos.dtype),
                   sin = widen_four(rows[i].sin, heads_.sin.dtype);
      const float4 low = values[i][0], high = values[i][1];
      values[i][0] = times_plus(low, cos, times(high, {-sin.x, -sin.y, -sin.z, -sin.w}));
      values[i][1] = times_plus(high, cos, times(low, sin));
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (uint64_t(rows[i].slot) >= uint64_t(kind_ ? heads_.capacity : INT32_MAX)) continue;
      const Floats to = {static_cast<uint8_t*>(out_.data) + uint64_t{uint32_t(rows[i].slot)} * pitch_,
                         out_.dtype};
      store_four(to, 0, times(values[i][0], inverse_)), store_four(to, half_, times(values[i][1], inverse_));
    }
  }

 private:
  const Heads& heads_;
  const int half_, feature_;
  const bool exists_;
  const int output_, kind_;
  Floats out_;
  uint32_t pitch_;  // in bytes
  bool normalizes_, turns_;
  float4 gain_[2];
  float inverse_;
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
      if (p.bias) bias_[half] = widen_four(fetch_four(p.bias, output(half)), p.bias.dtype);
    }
  }

  __device__ __forceinline__ Row fetch_column(int column, int end) const {
    return fetch(column >> p_.paired, column < end && !(p_.paired && column % 2));
  }

  // `line(segment)` is the shared address of the column's line, which starts at the output `first_output`.
  template <class Line>
  __device__ __forceinline__ void project(float4 (&halves)[2], int column, int first_output, int segments,
                                          float lift, Line line) const {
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
      halves[half] = times_plus(times(sums, lift), scale_[half], bias_[half]);
    }
  }

 private:
  const Params& p_;
  float4 scale_[2];
  float4 bias_[2] = {};
};

// Starts the epilogue's operands on their way from memory, without holding registers for them.
__device__ __forceinline__ void warm_operands(const Params& p, const NoHeads&, int output, Columns) {
  output = min(output, p.n - 1);
  ptx::touch(p.w.scale + p.w.scale_per_output * output);
  if (p.bias) ptx::touch(p.bias.from(output).data);
}

__device__ __forceinline__ void warm_operands(const Params& p, const Heads& heads, int output,
                                              Columns columns) {
  const int kind = heads.kind_of(output);
  ptx::touch(heads.w[kind].scale + heads.w[kind].scale_per_output * (output - heads.first[kind]));
  if (heads.divisor[kind]) ptx::touch(heads.divisor[kind]);
  if (heads.gain[kind]) ptx::touch(heads.gain[kind].from(output & (heads.head_dim - 1)).data);
  if (p.bias) ptx::touch(p.bias.from(output).data);
  const int first = columns.first >> p.paired, end = columns.end >> p.paired;
  ptx::touch(static_cast<const uint8_t*>(heads.slots) +
             min(first + int(threadIdx.x), end - 1) * heads.slot_bytes);
  const int at = first * heads.head_dim / 2 + 16 * threadIdx.x;
  if (heads.cos && kind < 2 && at < end * heads.head_dim / 2)
    ptx::touch(heads.cos.from(at).data), ptx::touch(heads.sin.from(at).data);
}

}  // namespace jax_nvfp4
