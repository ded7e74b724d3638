// Stores a matmul's results straight from registers, in any dtype and for any shape.
#pragma once

#include <numeric>

#include "matmul/epilogue.cuh"
#include "matmul/scheduler.h"

namespace jax_nvfp4 {

// Where a lane's share of `Count` fragments goes, which have the same outputs and adjacent rows.
//
// A small call ends in one warp's chain of dependent instructions. So all that does not need the sums is in
// the constructor, which can run before they exist, and the stores are predicated rather than branched round.
template <int Count>
class Destination {
 public:
  Destination() = default;

  // `output` and `row` are the lane's first. `end` is that of the row tile.
  __device__ __forceinline__ Destination(const MatmulParams& p, int output, int row, int end)
      : has_second_output_(output + 1 < p.n) {
    const int results = results_of(p.n, p.glu), log_bytes = p.out.dtype == Dtype::kF32 ? 2 : 1;
    const int64_t offset = (int64_t{result_row(p, row)} * results + results_of(output, p.glu)) << log_bytes;
    first_ = static_cast<uint8_t*>(p.out.data) + offset;
    row_bytes_ = uint32_t(results) << log_bytes;
    rows_left_ = output < p.n ? end - row : 0;
#pragma unroll
    for (float2& one : residual_) one = {kNoAddend, kNoAddend};
    if (p.residual) fetch_residual(p, static_cast<const uint8_t*>(p.residual) + offset);
    if (p.addend) [[unlikely]] {
      add_addend(p, p.addend.from(int64_t{result_row(p, row)} * p.addend_pitch + output));
    }
    ptx::pin_pointer(first_);
    ptx::pin(row_bytes_);
    ptx::pin(rows_left_);
  }

  __device__ __forceinline__ void store(const MatmulParams& p, const Epilogue& epilogue,
                                        const FragC (&sums)[Count]) const {
    const auto results = [&](int i, Glu glu) {
      return epilogue.apply(sums_of_row(sums[i / 2], i % 2, p.two_terms), glu, &residual_[i]);
    };
    const bool is_f32 = p.out.dtype == Dtype::kF32;

    // The usual case: both outputs in one store.
    if (p.stores_pairs) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float2 pair = results(i, Glu::kNone);
        ptx::store_if(exists(p, i) && !is_f32, first_ + offset(p, i),
                      round_pair(pair.x, pair.y, p.out.dtype));
        ptx::store_if(exists(p, i) && is_f32, first_ + offset(p, i), pair);
      }
      return;
    }

    // A GLU has one result. With an odd N there are two, but the pair may be misaligned.
    float2 values[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) values[i] = results(i, p.glu);
    const int count = has_second_output_ && p.glu == Glu::kNone ? 2 : 1;
#pragma unroll 1
    for (int which = 0; which < count; ++which) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float value = which ? values[i].y : values[i].x;
        uint8_t* const to = first_ + offset(p, i);
        ptx::store_if(exists(p, i) && !is_f32, to + 2 * which, uint16_t(round_pair(value, 0, p.out.dtype)));
        ptx::store_if(exists(p, i) && is_f32, to + 4 * which, bit_cast<uint32_t>(value));
      }
    }
  }

 private:
  static constexpr int kRows = 2 * Count;  // of the lane: two adjacent ones in each fragment of eight

  // The row of `out` to which one of the M rows belongs.
  static __device__ int result_row(const MatmulParams& p, int row) { return row >> (p.two_terms ? 1 : 0); }

  // Of the lane's `i`th row.
  __device__ bool exists(const MatmulParams& p, int i) const {
    return i / 2 * 8 + i % 2 < rows_left_ && !(i % 2 && p.two_terms);
  }
  __device__ uint64_t offset(const MatmulParams& p, int i) const {
    return uint64_t{row_bytes_} * uint32_t(result_row(p, i / 2 * 8) + i % 2);
  }

  // All the loads come first, so that they overlap.
  __device__ __forceinline__ void fetch_residual(const MatmulParams& p, const uint8_t* from) {
    uint2 bits[kRows] = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Floats row = {const_cast<uint8_t*>(from + offset(p, i)), p.out.dtype};
      if (exists(p, i)) bits[i] = {fetch_one(row, 0), fetch_one(row, has_second_output_)};
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      residual_[i] = {widen_one(bits[i].x, p.out.dtype), widen_one(bits[i].y, p.out.dtype)};
    }
  }

  __device__ __forceinline__ void add_addend(const MatmulParams& p, Floats from) {
    uint2 bits[kRows] = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Floats row = from.from(int64_t{result_row(p, i / 2 * 8) + i % 2} * p.addend_pitch);
      if (exists(p, i)) bits[i] = {fetch_one(row, 0), fetch_one(row, has_second_output_)};
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      residual_[i] = {__fadd_rn(residual_[i].x, widen_one(bits[i].x, from.dtype)),
                      __fadd_rn(residual_[i].y, widen_one(bits[i].y, from.dtype))};
    }
  }

  uint8_t* first_;
  uint32_t row_bytes_;
  int rows_left_;  // from the lane's first to the tile's end
  bool has_second_output_;
  float2 residual_[kRows];  // plus the addend
};

// Stores all of a warp's fragments. It takes a few at a time in a real loop, so that the code is there once.
template <int Count>
__device__ __forceinline__ void store_fragments(const MatmulParams& p, const Epilogue& epilogue, int output,
                                                RowTile rows, const FragC (&sums)[Count]) {
  constexpr int kAtOnce = std::gcd(Count, 4);
  const int end = Count == kAtOnce ? 1 : min(ceil_div(rows.end - rows.first, 8), Count);
#pragma unroll 1
  for (int first = 0; first < end; first += kAtOnce) {
    FragC some[kAtOnce];
#pragma unroll
    for (int f = 0; f < Count; ++f) {  // some = sums[first...], but registers cannot be indexed
      if (f < kAtOnce || first == f / kAtOnce * kAtOnce) some[f % kAtOnce] = sums[f];
    }
    Destination<kAtOnce>(p, output, rows.first + 8 * first + lane_row(), rows.end).store(p, epilogue, some);
  }
}

}  // namespace jax_nvfp4
