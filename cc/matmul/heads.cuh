// What `fused_qkv` does after the epilogue: RMSNorm of each head, RoPE, the division by a scale, and the
// store to Q or the cache.
//
// A thread has a *slice*: four features of a head's first half, and the four that RoPE pairs them with. So
// head_dim / 8 adjacent lanes have one head of one row. Every kernel ends this way, which gives them all the
// same bits.
//
// Where RoPE turns only the first features, a head's first slices have the two halves of those, and the
// others the two halves of the rest.
#pragma once

#include "matmul/epilogue.cuh"
#include "matmul/heads.h"

namespace jax_nvfp4 {

template <class MaybeHeads>
constexpr bool kHasHeads = std::is_same_v<MaybeHeads, Heads>;

// The rows' work has almost no branches: it is not overlapped with a main loop, and has too few warps to hide
// them.
class HeadSlice {
 public:
  // What differs from row to row.
  struct Row {
    float4 cos, sin;
    uint2 slot;  // in the cache, as the halves of an int64; or the row itself, for Q
    bool exists;
  };

  // For `angles`, in kernels that know when they are compiled that RoPE turns whole heads.
  static constexpr int kWholeHead = 0;

  // Slices are numbered through all heads. One past the last head reads the first, and stores nothing.
  __device__ __forceinline__ HeadSlice(const Heads& heads, int slice, int angles = kWholeHead)
      : heads_(heads), half_dim_(heads.head_dim / 2), angles_(angles == kWholeHead ? half_dim_ : angles) {
    const int in_half = 4 * slice & (half_dim_ - 1);
    const bool turns = angles == kWholeHead || in_half < angles;
    feature_ = turns ? in_half : in_half + angles_;
    gap_ = turns ? angles_ : half_dim_ - angles_;

    const bool exists = 8 * slice < heads.first_output[3];
    output_ = (exists ? 8 * slice & -heads.head_dim : 0) + feature_;
    projection_ = heads.projection_of(output_);
    const int slots = projection_ == kQuery ? INT32_MAX : heads.capacity;
    slot_limit_ = exists ? slots : 0;

    const Floats gain = heads.gain[projection_];
    uint4 gain_bits[2] = {};
    if (gain) {
      gain_bits[0] = fetch_four(gain, feature_);
      gain_bits[1] = fetch_four(gain, feature_ + gap_);
    }
    const float divisor = heads.divisor[projection_] ? *heads.divisor[projection_] : 1;
    out_ = heads.out[projection_].from(output_in_projection(0));
    row_bytes_ = heads.outputs_of(projection_) * bytes_of(out_.dtype);
    normalizes_ = has_norm(gain);
    rotates_ = heads.cos && projection_ < kValue && turns;
#pragma unroll
    for (int i = 0; i < 2; ++i) gain_[i] = gain ? widen_four(gain_bits[i], gain.dtype) : float4{1, 1, 1, 1};
    inverse_divisor_ = __frcp_rn(divisor);
  }

  __device__ int projection() const { return projection_; }
  // The first of the slice's four outputs in one half of its head.
  __device__ int output(int half) const { return output_ + half * gap_; }
  __device__ int feature(int half) const { return feature_ + half * gap_; }
  __device__ int output_in_projection(int half) const {
    return output(half) - heads_.first_output[projection_];
  }

  __device__ __forceinline__ Row fetch(uint32_t row, bool exists) const {
    Row result = {.cos = {}, .sin = {}, .slot = {row, 0}, .exists = exists};
    const uint32_t at = (row * angles_ + feature_) / 4;
    ptx::load_if(exists && rotates_, result.cos, reinterpret_cast<const float4*>(heads_.cos) + at);
    ptx::load_if(exists && rotates_, result.sin, reinterpret_cast<const float4*>(heads_.sin) + at);
    const uint32_t* slot = heads_.slots + row * heads_.slot_words;
    const bool has_slot = exists && projection_ > kQuery;
    ptx::load_if(has_slot, result.slot.x, slot);
    ptx::load_if(has_slot && heads_.slot_words == 2, result.slot.y, slot + 1);
    return result;
  }

  // Whole warps call this, with `values[row][half]`. Rows go together, so that their chains of dependent
  // instructions overlap. `over_head` makes a warp's sum into its head's, where a head has several warps.
  template <int Count, class OverHead>
  __device__ __forceinline__ void transform(const Row (&rows)[Count], float4 (&values)[Count][2],
                                            OverHead over_head) const {
    // Each head's sum of squares, over its 8, 16 or 32 lanes.
    float squares[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      squares[i] = __fadd_rn(add_squares(0, values[i][0]), add_squares(0, values[i][1]));
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const bool within_head = distance < 8 || 4 * distance < half_dim_;
#pragma unroll
      for (float& sum : squares) {
        const float other = __shfl_xor_sync(ptx::kAllLanes, sum, distance);
        if (within_head) sum = __fadd_rn(sum, other);
      }
    }
#pragma unroll
    for (float& sum : squares) sum = over_head(sum);

    // Normalize, rotate and divide.
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float factor =
          normalizes_ ? ptx::rsqrt(fmaf(squares[i], heads_.inverse_head_dim, heads_.eps)) : 1;
      float4 low = times(times(values[i][0], factor), gain_[0]);
      float4 high = times(times(values[i][1], factor), gain_[1]);
      if (rotates_) {
        const float4 cos = rows[i].cos, sin = rows[i].sin;
        const float4 rotated_low = times_plus(low, cos, times(high, {-sin.x, -sin.y, -sin.z, -sin.w}));
        high = times_plus(high, cos, times(low, sin));
        low = rotated_low;
      }
      values[i][0] = times(low, inverse_divisor_);
      values[i][1] = times(high, inverse_divisor_);
    }
  }

  // The same, and the stores.
  template <int Count, class OverHead>
  __device__ __forceinline__ void finish(const Row (&rows)[Count], float4 (&values)[Count][2],
                                         OverHead over_head) const {
    transform(rows, values, over_head);

    // One branch on the dtype serves all the rows.
    if (out_.dtype == Dtype::kE4M3) {
      store<Dtype::kE4M3>(rows, values);
    } else if (out_.dtype == Dtype::kBf16) {
      store<Dtype::kBf16>(rows, values);
    } else if (out_.dtype == Dtype::kF16) {
      store<Dtype::kF16>(rows, values);
    } else {
      store<Dtype::kF32>(rows, values);
    }
  }

 private:
  template <Dtype Type, int Count>
  __device__ __forceinline__ void store(const Row (&rows)[Count], const float4 (&values)[Count][2]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      uint8_t* const to = static_cast<uint8_t*>(out_.data) + uint64_t{rows[i].slot.x} * row_bytes_;
      // A negative slot is a large unsigned one. `&` keeps this to one branch.
      if (rows[i].exists & (rows[i].slot.x < slot_limit_) & (rows[i].slot.y == 0)) {
        store_four({to, Type}, 0, values[i][0]);
        store_four({to + gap_ * bytes_of(Type), Type}, 0, values[i][1]);
      }
    }
  }

  const Heads& heads_;
  const int half_dim_, angles_;
  int feature_, gap_;  // the slice's first feature in its head, and how far on its other four are
  int output_, projection_;
  uint32_t slot_limit_;
  Floats out_;
  uint32_t row_bytes_;
  bool normalizes_, rotates_;
  float4 gain_[2];
  float inverse_divisor_;
};

// A slice's values, from projections in global memory.
template <class Team>
__device__ __forceinline__ void read_projected(const Projected& from, const HeadSlice& slice, int row,
                                               float4 (&values)[2], Team team) {
  const float* in_row = from.values[slice.projection()] + int64_t{row} * from.pitch[slice.projection()];
  team.read_operands([&](auto&& reader) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      values[half] = reader.at(reinterpret_cast<const float4*>(in_row + slice.output_in_projection(half)));
    }
  });
}

// The team's threads have adjacent slices, and `warp_sums` is a float of shared memory for each of its warps.
template <class Team>
__device__ __forceinline__ void finish_projected_slice(const Projected& from, const Heads& heads, int angles,
                                                       int row, int index, float* warp_sums, Team team) {
  const HeadSlice slice(heads, index, angles);
  const HeadSlice::Row rows[] = {slice.fetch(row, true)};
  float4 values[1][2];
  read_projected(from, slice, row, values[0], team);
  slice.finish(rows, values, [&](float squares) {
    if (heads.head_dim <= kLongestFusedHead) return squares;
    const int warp = team.thread() / 32;  // a head of 512 is two warps'
    if (threadIdx.x % 32 == 0) warp_sums[warp] = squares;
    team.sync();
    return __fadd_rn(warp_sums[warp & ~1], warp_sums[warp | 1]);
  });
}

// A slice that takes a matmul's sums from shared memory, for a pair of rows at a time. There such a pair is a
// *line*, which holds a lane's `FragC` for every two outputs, in the outputs' order.
class SliceOfSums : public HeadSlice {
 public:
  // The lines start at `first_output`.
  __device__ __forceinline__ SliceOfSums(const MatmulParams& p, const Heads& heads, float rescale, int slice,
                                         int first_output)
      : HeadSlice(heads, slice), p_(p) {
    const Weight& w = heads.w[projection()];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float4 scale, bias = {};
      if (w.scale_per_output) {
        scale = *reinterpret_cast<const float4*>(w.scale + output_in_projection(half));
      } else {
        scale = {*w.scale, *w.scale, *w.scale, *w.scale};
      }
      if (p.bias) bias = widen_four(fetch_four(p.bias, output(half)), p.bias.dtype);
      epilogues_[2 * half] = {.rescale = rescale, .scale = {scale.x, scale.y}, .bias = {bias.x, bias.y}};
      epilogues_[2 * half + 1] = {.rescale = rescale, .scale = {scale.z, scale.w}, .bias = {bias.z, bias.w}};
      offset_[half] = max(output(half) - first_output, 0) * (sizeof(FragC) / 2);
    }
  }

  // `row` is the pair's first of the M rows, and `end` that of the row tile.
  __device__ __forceinline__ void fetch_pair(Row (&rows)[2], int row, int end) const {
    rows[0] = fetch(row >> (p_.two_terms ? 1 : 0), row < end);
    rows[1] = fetch(row + 1, row + 1 < end && !p_.two_terms);
  }

  // `line(segment)` is the shared address of that segment's line for the pair.
  template <class Line>
  __device__ __forceinline__ void finish_pair(const Row (&rows)[2], int segments, Line line) const {
    FragC sums[kPairs];
    const auto read = [&](uint32_t from, int pair) {
      return ptx::shared_as<const FragC>(from + offset_[pair / 2] + pair % 2 * 16);
    };
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) sums[pair] = read(line(0), pair);
#pragma unroll 1
    for (int segment = 1; segment < segments; ++segment) {
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) sums[pair] = add(sums[pair], read(line(segment), pair));
    }

    const auto projected = [&](int row, int pair) {
      return epilogues_[pair].apply(sums_of_row(sums[pair], row, p_.two_terms), Glu::kNone, nullptr);
    };
    float4 values[2][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float2 first = projected(row, 2 * half), second = projected(row, 2 * half + 1);
        values[row][half] = {first.x, first.y, second.x, second.y};
      }
    }
    finish(rows, values, [](float squares) { return squares; });
  }

 private:
  static constexpr int kPairs = 4;  // of outputs in a slice

  const MatmulParams& p_;
  Epilogue epilogues_[kPairs];
  uint32_t offset_[2];  // of each half's sums within a line
};

// As for a plain matmul, in `epilogue.cuh`.
__device__ __forceinline__ uint32_t prefetch_epilogue(const MatmulParams& p, const Heads& heads,
                                                      int /*weight*/, int output) {
  output = min(output, p.n - 1);
  const int projection = heads.projection_of(output), lane_in_quad = threadIdx.x % 4;
  const Weight& w = heads.w[projection];
  const void* optional = nullptr;
  if (lane_in_quad == 1) optional = heads.divisor[projection];
  if (lane_in_quad == 2) optional = heads.gain[projection].from(output & (heads.head_dim - 1)).data;
  if (lane_in_quad == 3) optional = p.bias.from(output).data;
  const float* scale = w.scale + w.scale_per_output * (output - heads.first_output[projection]);
  return ptx::prefetch_l1(optional ? optional : scale);
}

}  // namespace jax_nvfp4
