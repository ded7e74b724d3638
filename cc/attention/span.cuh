// One span of a tile of rows, by a team of eight warps.
//
// They first share out its keys, and then the values' features. Neither splits a sum, so the order is that of
// one warp taking step after step. They hold a *load* of tokens at a time: the whole span, or one step if the
// head is in parts. A load's keys are [part][token] in shared memory, and so are its values.
#pragma once

#include "attention/partials.cuh"
#include "attention/queries.cuh"

namespace jax_nvfp4 {

constexpr int kSpanWarps = 8;

template <class Layout>
struct SpanScratch {
  alignas(16) uint8_t queries[Layout::kParts][Layout::kQueryBytes];
  float factors[Layout::kParts][kWarpRows];
  float2 maxima[kSpanWarps][8];  // of each warp's keys, by quad
};

// A thread's share of the tile's queries, on their way to shared memory.
template <class Layout>
class SpanQueries {
 public:
  __device__ __forceinline__ void fetch(const Rows& rows, int thread) {
#pragma unroll
    for (int i = 0; i < kOwnRows * Layout::kParts; ++i) {
      own_[i].fetch(rows, row_of(thread, i), i % Layout::kParts);
    }
  }

  // From a copy of the tile's rows, of whole heads.
  __device__ __forceinline__ void fetch(const Rows& rows, int thread, Floats tile) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (row_of(thread, i) < rows.count) own_[i].fetch(tile.from(row_of(thread, i) * Layout::kHeadDim));
    }
  }

  __device__ __forceinline__ void write(const Rows& rows, int thread, float scale,
                                        SpanScratch<Layout>& to) const {
#pragma unroll
    for (int i = 0; i < kOwnRows * Layout::kParts; ++i) {
      const int row = row_of(thread, i), part = i % Layout::kParts;
      if (ptx::uniform(row) >= rows.count) break;  // stale bytes in one row reach no other
      const float factor = own_[i].write(rows.p.q.dtype, scale, row, ptx::shared_address(to.queries[part]));
      if (thread % kLanes == 0) to.factors[part][row] = factor;
    }
  }

 private:
  static constexpr int kLanes = QueryRow<Layout>::kLanes, kRowsAtOnce = 32 * kSpanWarps / kLanes;
  static constexpr int kOwnRows = kWarpRows / kRowsAtOnce;

  static __device__ int row_of(int thread, int i) {
    return thread / kLanes + i / Layout::kParts * kRowsAtOnce;
  }

  QueryRow<Layout> own_[kOwnRows * Layout::kParts];
};

template <class Layout>
class SharedSpan {
 public:
  static constexpr int kLoad = Layout::kParts > 1 ? Layout::kStep : Layout::kSpan;  // tokens
  static constexpr int kPartBytes = kLoad * Layout::kTokenBytes;
  static constexpr int kLoadBytes = Layout::kParts * kPartBytes;  // of the keys, or of the values

  // `warp` is among the team's.
  __device__ explicit SharedSpan(int warp) : warp_(warp) {}

  // Adds the load from `start`, whose keys it overwrites. The team must have synced since the queries and the
  // keys arrived. Each thread calls `await_values` as late as it can.
  template <class Team, class Wait>
  __device__ __forceinline__ void add(const AttentionParams& p, SpanScratch<Layout>& scratch, uint32_t keys,
                                      uint32_t values, const Range (&seen)[2], int start, bool all_seen,
                                      Team team, Wait await_values) {
    const int lane = threadIdx.x % 32, quad = lane / 4;
    const bool has_keys = kKeyWarps == kSpanWarps || warp_ < kKeyWarps;

    // 1. Each warp has some of the keys: their logits, and the maxima over them.
    FragC logits[kOwnTiles] = {};
    if (has_keys) {
      const int own_first = 8 * kOwnTiles * warp_;
#pragma unroll
      for (int part = 0; part < Layout::kParts; ++part) {
        FragC scores[kOwnTiles];
        multiply_keys<Layout>(scores, p.q.dtype, ptx::shared_address(scratch.queries[part]),
                              keys + part * kPartBytes, own_first);
        to_logits(scores, {scratch.factors[part][quad], scratch.factors[part][quad + 8]});
#pragma unroll
        for (int i = 0; i < kOwnTiles; ++i)
          logits[i] = part ? jax_nvfp4::add(logits[i], scores[i]) : scores[i];
      }
      const float2 own_max = cap_and_mask(p, logits, seen, start + own_first, all_seen);
      if (lane % 4 == 0) scratch.maxima[warp_][quad] = own_max;
    }
    team.sync();

    // 2. The running maximum after each step, as one warp would have had it. Each warp's probabilities are
    // relative to that of its own step. They take the keys' place, as a `FragA` for every 16 tokens.
    const float2 max_before = row_max_;
    float2 max_after[kSteps], max_after_own = {};
#pragma unroll
    for (int other = 0; other < kKeyWarps; ++other) {
      row_max_ = larger(row_max_, scratch.maxima[other][quad]);
      max_after[other / kWarpsPerStep] = row_max_;
      if (other / kWarpsPerStep == warp_ / kWarpsPerStep) max_after_own = row_max_;
    }
#pragma unroll
    for (int i = 0; i < kOwnTiles && has_keys; ++i) {
      const int tile = kOwnTiles * warp_ + i;
      ptx::shared_as<uint2>(keys + tile / 2 * kFragmentBytes + 16 * lane + tile % 2 * 8) =
          to_probabilities<typename Layout::Type>(logits[i], max_after_own);
    }
    await_values();
    team.sync();
    if (!has_slices()) return;

    // 3. Each warp has every eighth slice of the features, and takes the steps in order.
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      StepProbabilities<Layout> probabilities;
#pragma unroll
      for (int i = 0; i < kStep / 16; ++i) {
        const uint32_t fragment = keys + (step * kStep / 16 + i) * kFragmentBytes;
        assign(probabilities[i], ptx::shared_as<const uint4>(fragment + 16 * lane));
      }
      const float4 factors = rescaling(step ? max_after[max(step - 1, 0)] : max_before, max_after[step]);
      row_sums_ = times(row_sums_, factors);
      if (warp_ == 0) add_probabilities<Layout>(row_sums_, probabilities);
#pragma unroll
      for (int i = 0; i < kOwnSlices; ++i) {
        const int part = i * kSpanWarps / Layout::kSlices, slice = warp_ + i * kSpanWarps % Layout::kSlices;
        slices_[i].rescale(factors);
        slices_[i].add(probabilities, values + part * kPartBytes, step * kStep, slice);
      }
    }
  }

  __device__ __forceinline__ void write(const Rows& rows, const Range (&seen)[2], int span) const {
    if (has_slices()) write_partials(rows, seen, span, slices_, warp_, kSpanWarps, row_max_, row_sums_);
  }

 private:
  static constexpr int kStep = Layout::kStep, kSteps = kLoad / kStep;
  static constexpr int kKeyWarps = std::min(kSpanWarps, kLoad / 8), kWarpsPerStep = kKeyWarps / kSteps;
  static constexpr int kOwnTiles = kLoad / 8 / kKeyWarps;  // of eight keys
  static constexpr int kSlices = Layout::kHeadDim / 16, kOwnSlices = ceil_div(kSlices, kSpanWarps);

  __device__ bool has_slices() const { return kSlices >= kSpanWarps || warp_ < kSlices; }

  const int warp_;
  OutputSlice<Layout> slices_[kOwnSlices];
  FragC row_sums_ = {};
  float2 row_max_ = {kNoMax, kNoMax};
};

}  // namespace jax_nvfp4
