// For a warp that walks its rows' whole context: all that `merge_kernel` does, in registers.
#pragma once

#include "attention/softmax.cuh"

namespace jax_nvfp4 {

// `own_row` is the first of the lane's two among `rows`, and `first_slice` that of the warp's in the head.
template <class Layout, int Slices>
class Totals {
 public:
  __device__ __forceinline__ void add(const SpanSums<Layout, Slices>& span) {
    const float2 new_max = larger(row_max_, span.row_max);
    const float4 total_factors = rescaling(row_max_, new_max),
                 span_factors = rescaling(span.row_max, new_max);
    row_max_ = new_max;
    row_sums_ = merge(row_sums_, total_factors, span.row_sums, span_factors);
#pragma unroll
    for (int i = 0; i < 2 * Slices; ++i) {
      FragC& total = slices_[i / 2].tiles[i % 2];
      total = merge(total, total_factors, span.slices[i / 2].tiles[i % 2], span_factors);
    }
  }

  __device__ __forceinline__ void apply_gate(const Rows& rows, int own_row, int first_slice) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = own_row + 8 * r;
      if (rows.position(row) < 0) continue;
      const Floats gates = rows.p.gate.from(rows.head(row) * Layout::kHeadDim + 16 * first_slice);
      float2 own[2 * Slices];
      load_pairs(gates, own);
#pragma unroll
      for (int i = 0; i < 2 * Slices; ++i) {
        const float2 total = slices_[i / 2].pair(r, i % 2);
        slices_[i / 2].set_pair(r, i % 2, {gated(total.x, own[i].x), gated(total.y, own[i].y)});
      }
    }
  }

  // Whether any total of the lane's first or second row, over the lane's quad, is not finite.
  __device__ __forceinline__ bool is_spoiled(int r) const {
    float probe = 0;  // zero times a number is NaN only if that is not finite
#pragma unroll
    for (int i = 0; i < 2 * Slices; ++i) {
      const float2 pair = slices_[i / 2].pair(r, i % 2);
      probe = fmaf(0, pair.x, fmaf(0, pair.y, probe));
    }
    return isnan(sum_over_lanes(probe, 4));
  }

  // Normalizes and stores.
  __device__ __forceinline__ void store(const Rows& rows, int own_row, int first_slice,
                                        const bool (&spoiled)[2]) const {
    const AttentionParams& p = rows.p;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = own_row + 8 * r;
      if (row >= rows.count) continue;
      const float row_sum = with_sink(r ? row_sums_.z : row_sums_.x, r ? row_max_.y : row_max_.x,
                                      sink_logit(p, rows.head(row)));
      const float factor = output_factor(p, *p.v_scale, rows.position(row), row_sum, spoiled[r]);
      const Floats to = p.out.from(rows.head(row) * Layout::kHeadDim + 16 * first_slice);
#pragma unroll
      for (int i = 0; i < 2 * Slices; ++i) {
        const float2 total = slices_[i / 2].pair(r, i % 2);
        store_two(to, feature(i), {to_output(total.x, factor), to_output(total.y, factor)});
      }
    }
  }

 private:
  // Where one of the lane's pairs is, from the warp's first feature.
  static __device__ int feature(int pair) { return pair / 2 * 16 + Layout::feature(pair % 2); }

  // One branch on the dtype serves all the loads, so that they overlap.
  static __device__ __forceinline__ void load_pairs(Floats row, float2 (&pairs)[2 * Slices]) {
    if (row.dtype == Dtype::kF32) {
#pragma unroll
      for (int i = 0; i < 2 * Slices; ++i) pairs[i] = static_cast<const float2*>(row.data)[feature(i) >> 1];
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * Slices; ++i) {
      const uint32_t halves = static_cast<const uint32_t*>(row.data)[feature(i) >> 1];
      pairs[i] = {widen_one(halves & 0xFFFF, row.dtype), widen_one(halves >> 16, row.dtype)};
    }
  }

  OutputSlice<Layout> slices_[Slices];
  FragC row_sums_ = {};
  float2 row_max_ = {kNoMax, kNoMax};
};

}  // namespace jax_nvfp4
