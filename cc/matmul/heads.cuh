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

// The rows' work has almost no branches: a tile's epilogue is not overlapped, and has too few warps to hide
// them.
class HeadSlice {
 public:
  // What differs from row to row.
  struct Row {
    float4 cos, sin;
    uint2 slot;  // or the row itself, for Q
    bool exists;
  };

  // Slices are numbered through all heads. One past the last head stores nothing.
  __device__ __forceinline__ HeadSlice(const Heads& heads, int slice)
      : heads_(heads),
        half_(heads.head_dim / 2),
        feature_(4 * slice & (half_ - 1)),
        output_((8 * slice < heads.first[3] ? 8 * slice & -heads.head_dim : 0) + feature_),
        kind_(heads.kind_of(output_)),
        limit_(8 * slice >= heads.first[3] ? 0
               : kind_                     ? heads.capacity
                                           : INT32_MAX) {
    const Floats gain = heads.gain[kind_];
    uint4 bits[2] = {};
    if (gain) bits[0] = fetch_four(gain, feature_), bits[1] = fetch_four(gain, feature_ + half_);
    const float divisor = heads.divisor[kind_] ? *heads.divisor[kind_] : 1;
    out_ = heads.out[kind_].from(output_in_kind(0));
    pitch_ = (heads.first[kind_ + 1] - heads.first[kind_]) * bytes_of(out_.dtype);
    normalizes_ = bool(gain), turns_ = heads.cos && kind_ < 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) gain_[i] = gain ? widen_four(bits[i], gain.dtype) : float4{1, 1, 1, 1};
    inverse_ = __frcp_rn(divisor);
  }

  __device__ int kind() const { return kind_; }
  __device__ int output(int half) const { return output_ + half * half_; }
  __device__ int output_in_kind(int half) const { return output(half) - heads_.first[kind_]; }

  __device__ __forceinline__ Row fetch(uint32_t row, bool exists) const {
    Row result = {{}, {}, {row, 0}, exists};
    const uint32_t at = (row * half_ + feature_) / 4;
    ptx::load_if(exists && turns_, result.cos, reinterpret_cast<const float4*>(heads_.cos) + at);
    ptx::load_if(exists && turns_, result.sin, reinterpret_cast<const float4*>(heads_.sin) + at);
    const uint32_t* slot = heads_.slots + row * heads_.slot_words;
    ptx::load_if(exists && kind_ > 0, result.slot.x, slot);
    ptx::load_if(exists && kind_ > 0 && heads_.slot_words == 2, result.slot.y, slot + 1);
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
      for (float& sum : squares) {
        const float other = __shfl_xor_sync(0xFFFFFFFF, sum, distance);
        if (distance < 8 || 4 * distance < half_) sum = __fadd_rn(sum, other);
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float factor = normalizes_ ? ptx::inverse_root(fmaf(squares[i], heads_.mean, heads_.eps)) : 1;
      float4 low = times(times(values[i][0], factor), gain_[0]),
             high = times(times(values[i][1], factor), gain_[1]);
      if (turns_) {
        const float4 cos = rows[i].cos, sin = rows[i].sin;
        const float4 turned = times_plus(low, cos, times(high, {-sin.x, -sin.y, -sin.z, -sin.w}));
        high = times_plus(high, cos, times(low, sin)), low = turned;
      }
      values[i][0] = times(low, inverse_), values[i][1] = times(high, inverse_);
    }
    out_.dtype == Dtype::kE4M3   ? store<Dtype::kE4M3>(rows, values)
    : out_.dtype == Dtype::kBf16 ? store<Dtype::kBf16>(rows, values)
    : out_.dtype == Dtype::kF16  ? store<Dtype::kF16>(rows, values)
                                 : store<Dtype::kF32>(rows, values);
  }

 private:
  template <Dtype Type, int Count>
  __device__ __forceinline__ void store(const Row (&rows)[Count], const float4 (&values)[Count][2]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      uint8_t* const to = static_cast<uint8_t*>(out_.data) + uint64_t{rows[i].slot.x} * pitch_;
      if (rows[i].exists & (rows[i].slot.x < limit_) & (rows[i].slot.y == 0)) {
        store_four({to, Type}, 0, values[i][0]),
            store_four({to + half_ * bytes_of(Type), Type}, 0, values[i][1]);
      }
    }
  }

  const Heads& heads_;
  const int half_, feature_, output_, kind_;
  const uint32_t limit_;  // of the slots
  Floats out_;
  uint32_t pitch_;  // in bytes
  bool normalizes_, turns_;
  float4 gain_[2];
  float inverse_;
};

// A slice that takes a matmul's sums from shared memory, two columns at a time. There, such a pair is a line
// of `line_bytes`, which holds the lanes' shares of fragments in the order of their outputs.
class StagedSlice : public HeadSlice {
 public:
  // The lines start at `first_output`.
  __device__ __forceinline__ StagedSlice(const Params& p, const Heads& heads, int slice, int first_output)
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
      offset_[half] = 8 * max(output(half) - first_output, 0);
    }
  }

  __device__ __forceinline__ void fetch_pair(Row (&rows)[2], int column, int end) const {
    rows[0] = fetch(column >> p_.paired, column < end);
    rows[1] = fetch(column + 1, column + 1 < end && !p_.paired);
  }

  // `line(segment)` is the shared address of the pair's line.
  template <class Line>
  __device__ __forceinline__ void project(float4 (&values)[2][2], int segments, float lift, Line line) const {
    float4 sums[4];
    const auto share = [&](uint32_t from, int i) {
      return *reinterpret_cast<const float4*>(ptx::shared_pointer(from + offset_[i / 2] + i % 2 * 16));
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = share(line(0), i);
#pragma unroll 1
    for (int segment = 1; segment < segments; ++segment) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = add(sums[i], share(line(segment), i));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 a = sums[2 * half], b = sums[2 * half + 1], even = {a.x, a.z, b.x, b.z},
                   odd = {a.y, a.w, b.y, b.w};
      const float4 rows[] = {p_.paired ? add(even, odd) : even, odd};
#pragma unroll
      for (int i = 0; i < 2; ++i)
        values[i][half] = times_plus(lift == 1 ? rows[i] : times(rows[i], lift), scale_[half], bias_[half]);
    }
  }

 private:
  const Params& p_;
  float4 scale_[2], bias_[2] = {};
  uint32_t offset_[2];
};

// Starts the epilogue's operands on their way from memory, for one register. The four lanes of a quad have
// the same `output`, and take one each.
__device__ __forceinline__ uint32_t touch_operands(const Params& p, const NoHeads&, int output) {
  output = min(output, p.n - 1);
  return ptx::touch(threadIdx.x % 2 && p.bias ? p.bias.from(output).data
                                              : p.w.scale + p.w.scale_per_output * output);
}

__device__ __forceinline__ uint32_t touch_operands(const Params& p, const Heads& heads, int output) {
  const int kind = heads.kind_of(output), which = threadIdx.x % 4;
  const void* optional = which == 1   ? heads.divisor[kind]
                         : which == 2 ? heads.gain[kind].from(output & (heads.head_dim - 1)).data
                         : which == 3 ? p.bias.from(output).data
                                      : nullptr;
  return ptx::touch(optional ? optional
                             : heads.w[kind].scale +
                                   heads.w[kind].scale_per_output * (output - heads.first[kind]));
}

}  // namespace jax_nvfp4
