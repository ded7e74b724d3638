// Attention for many queries. Each warp has 16 rows and walks their whole context, merging spans as it goes,
// so it needs no scratch. The CTA's warps share the copies of keys and values.
#pragma once

#include "attention/softmax.cuh"

namespace jax_nvfp4 {

constexpr int kLeastSharedBytes = 96 * 1024;  // every GPU gives a CTA a little more
constexpr int kWalkSlices = 8;  // whose sums and totals fit in registers; a longer head takes two CTAs

template <class Layout>
struct WalkMemory {
  static constexpr int kStepBytes = kStepTokens * Layout::kTokenBytes;
  static constexpr int kWarps = 2 * kStepBytes + 4 * Layout::kQueryBytes <= kLeastSharedBytes ? 4 : 2;
  static constexpr int kRows = kWarps * kWarpRows, kQueryBytes = kWarps * Layout::kQueryBytes;
  static constexpr int kStages = 4 * kStepBytes + kQueryBytes <= kLeastSharedBytes ? 2 : 1;
  static_assert(2 * kStages * kStepBytes + kQueryBytes <= kLeastSharedBytes);

  uint8_t keys[kStages][kStepBytes], values[kStages][kStepBytes];
  uint8_t queries[kWarps][Layout::kQueryBytes];
  float factors[kRows];
};

// Launched with a grid of (sequences * kv_heads * tiles of rows, shares of the features). Late queries have
// the most to do, and go first.
template <class Layout>
__global__ void __launch_bounds__(32 * WalkMemory<Layout>::kWarps, 2)
    walk_kernel(bool followed, const __grid_constant__ AttentionParams p) {
  using Memory = WalkMemory<Layout>;
  constexpr int kSlices = std::min(Layout::kSlices, kWalkSlices), kTiles = kStepTokens / 8;
  extern __shared__ __align__(128) uint8_t walk_memory[];
  Memory& memory = *reinterpret_cast<Memory*>(walk_memory);
  const int lane = threadIdx.x % 32, warp = ptx::uniform(threadIdx.x / 32);
  const uint32_t queries = ptx::shared_address(memory.queries[warp]);
  const int first_slice = Layout::kSlices > kSlices ? blockIdx.y * kSlices : 0;

  ptx::let_next_kernel_start(followed);
  const int units = p.sequences * p.kv_heads.value, own_row = kWarpRows * warp + lane / 4;
  const Rows rows(p, blockIdx.x % units, (gridDim.x - 1 - blockIdx.x) / units * Memory::kRows, Memory::kRows);
  const Range all[] = {visible(p, rows.position(lane)), visible(p, rows.position(lane + Memory::kRows - 32))};
  const Range wanted = hull(all[0], all[1]), common = overlap(all[0], all[1]);
  const Range seen[] = {visible(p, rows.position(own_row)), visible(p, rows.position(own_row + 8))};
  const float scale = logit_scale(p);
  ptx::wait_for_previous_kernel();

  TokenCopier<Layout, kStepTokens, 32 * Memory::kWarps> copier;
  const auto copy = [&](int start) {
    if (start > wanted.last) return;
    const int stage = uint32_t(start) / kStepTokens % Memory::kStages;
    copier.copy_keys(rows, start, wanted, ptx::shared_address(memory.keys[stage]));
    copier.copy_values(rows, start, wanted, ptx::shared_address(memory.values[stage]));
    copier.look_up(rows, start + kStepTokens);
  };
  const int begin = wanted.last < 0 ? 0 : wanted.first / kStepTokens * kStepTokens;
  copier.look_up(rows, begin);
  copy(begin);

  const float2 factors =
      write_queries<Layout>(rows, kWarpRows * warp, scale, queries, memory.factors + kWarpRows * warp);

  SliceSums<Layout> totals[kSlices];
  float4 weight_totals = {};
  float2 total_peak = {kNoPeak, kNoPeak};
#pragma unroll 1
  for (int start = begin; start <= wanted.last;) {
    SpanSums<Layout, kSlices> span;
#pragma unroll 1
    do {
      const int stage = uint32_t(start) / kStepTokens % Memory::kStages;
      const uint32_t keys = ptx::shared_address(memory.keys[stage]),
                     values = ptx::shared_address(memory.values[stage]);
      const bool all_seen = common.covers(start, kStepTokens);
      ptx::wait_copies<0>();
      if (!all_seen) copier.quarantine(keys, values);
      __syncthreads();
      if constexpr (Memory::kStages == 2) copy(start + kStepTokens);

      float4 scores[kTiles];
      multiply_keys<Layout>(scores, p.q.dtype, queries, keys, 0);
      span.add(scores, to_logits(scores, factors, seen, start, all_seen), values, first_slice, [] {});

      if constexpr (Memory::kStages == 1) __syncthreads(), copy(start + kStepTokens);
      start += kStepTokens;
    } while (start % Layout::kSpan && start <= wanted.last);

    const float2 raised = larger(total_peak, span.peak);
    const float4 total_decay = decay(total_peak, raised), span_decay = decay(span.peak, raised);
    total_peak = raised;
    weight_totals = merge(weight_totals, total_decay, span.weight_sums, span_decay);
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      float4& total = totals[i / 2].tiles[i % 2];
      total = merge(total, total_decay, span.slices[i / 2].tiles[i % 2], span_decay);
    }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = own_row + 8 * r;
    if (row >= rows.count) continue;
    const float factor =
        output_factor(p, *p.v_scale, rows.position(row), r ? weight_totals.z : weight_totals.x);
    const Floats to = p.out.from(rows.index(row) * Layout::kHeadDim + 16 * first_slice);
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const float2 total = totals[i / 2].pair(r, i % 2);
      store_two(to, i / 2 * 16 + Layout::feature(i % 2),
                {to_output(total.x, factor), to_output(total.y, factor)});
    }
  }
}

}  // namespace jax_nvfp4
