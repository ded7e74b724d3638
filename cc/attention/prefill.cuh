// Attention for many queries. Each warp has 16 rows and walks their whole context, merging spans as it goes,
// so it needs no scratch. The CTA's warps share the copies of keys and values.
#pragma once

#include "attention/queries.cuh"
#include "attention/totals.cuh"
#include "device/pdl.cuh"

namespace jax_nvfp4 {

constexpr int kLeastSharedBytes = 96 * 1024;  // every GPU gives a CTA a little more
constexpr int kPrefillSlices =
    8;  // whose span sums and totals fit in registers; a longer head takes two CTAs

template <class Layout>
struct PrefillMemory {
  static constexpr int kStepBytes = Layout::kStep * Layout::kTokenBytes;  // of the keys, or of the values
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
__global__ void __launch_bounds__(32 * PrefillMemory<Layout>::kWarps, 2)
    prefill_kernel(Pdl pdl, const __grid_constant__ AttentionParams p) {
  using Memory = PrefillMemory<Layout>;
  constexpr int kStep = Layout::kStep, kSlices = std::min(Layout::kSlices, kPrefillSlices);
  extern __shared__ __align__(128) uint8_t prefill_memory[];
  Memory& memory = *reinterpret_cast<Memory*>(prefill_memory);
  const int lane = threadIdx.x % 32, warp = ptx::uniform(threadIdx.x / 32);
  const uint32_t queries = ptx::shared_address(memory.queries[warp]);
  const int first_slice = Layout::kSlices > kSlices ? blockIdx.y * kSlices : 0;

  // While the kernel before still runs: what the CTA's rows see, and what the lane's own two do.
  trigger_next_kernel(pdl);
  const int sequence_heads = p.sequences * p.kv_heads.value, own_row = kWarpRows * warp + lane / 4;
  const int row_tile = (gridDim.x - 1 - blockIdx.x) / sequence_heads;
  const Rows rows(p, blockIdx.x % sequence_heads, row_tile * Memory::kRows, Memory::kRows);
  const Range of_cta[] = {visible(p, rows.position(lane)),
                          visible(p, rows.position(lane + Memory::kRows - 32))};
  const Range wanted = seen_by_any(of_cta), unmasked = seen_by_all(of_cta);
  const Range seen[] = {visible(p, rows.position(own_row)), visible(p, rows.position(own_row + 8))};
  const float scale = logit_scale(p);
  wait_for_previous_kernel();

  // Start the first step's copies, and convert the queries meanwhile.
  TokenCopier<Layout, kStep, 32 * Memory::kWarps> copier;
  const auto stage_of = [](int start) { return uint32_t(start) / kStep % Memory::kStages; };
  const auto copy_step = [&](int start) {
    if (start > wanted.last) return;
    copier.copy_keys(rows, start, wanted, ptx::shared_address(memory.keys[stage_of(start)]));
    copier.copy_values(rows, start, wanted, ptx::shared_address(memory.values[stage_of(start)]));
    copier.look_up(rows, start + kStep);
  };
  const int begin = wanted.last < 0 ? 0 : wanted.first / kStep * kStep;
  copier.look_up(rows, begin);
  copy_step(begin);
  const float2 factors =
      write_queries<Layout>(rows, kWarpRows * warp, scale, queries, memory.factors + kWarpRows * warp);

  Totals<Layout, kSlices> totals;
#pragma unroll 1
  for (int start = begin; start <= wanted.last;) {
    // One span's steps. With two stages the next step is copied during this one, and otherwise after it.
    SpanSums<Layout, kSlices> span;
#pragma unroll 1
    do {
      const uint32_t keys = ptx::shared_address(memory.keys[stage_of(start)]);
      const uint32_t values = ptx::shared_address(memory.values[stage_of(start)]);
      const bool all_seen = unmasked.covers(start, kStep);
      ptx::cp_async_wait<0>();
      if (!all_seen) copier.move_nans_to_keys(keys, values);
      __syncthreads();
      if constexpr (Memory::kStages == 2) copy_step(start + kStep);

      FragC logits[kStep / 8];
      multiply_keys<Layout>(logits, p.q.dtype, queries, keys, 0);
      to_logits(logits, factors);
      const float2 step_max = cap_and_mask(p, logits, seen, start, all_seen);
      span.add(logits, step_max, values, first_slice, [] {});

      if constexpr (Memory::kStages == 1) {
        __syncthreads();
        copy_step(start + kStep);
      }
      start += kStep;
    } while (start % Layout::kSpan && start <= wanted.last);
    totals.add(span);
  }

  if (p.gate) totals.apply_gate(rows, own_row, first_slice);
  totals.store(rows, own_row, first_slice, {totals.is_spoiled(0), totals.is_spoiled(1)});
  flush_writes(pdl);
}

// Where two CTAs share a head's features, each can make NaN only of its own half. This gives the other half
// the same NaN. A thread per query and head.
template <int HeadDim>
__global__ void spread_nan_kernel(Pdl pdl, const __grid_constant__ AttentionParams p) {
  trigger_next_kernel(pdl);
  wait_for_previous_kernel();
  const int64_t head = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (head >= p.sequences * p.queries * p.kv_heads.value * p.group.value) return;
  const Floats out = p.out.from(head * HeadDim);
  const float first = load_one(out, 0), second = load_one(out, HeadDim / 2);
  if (isnan(first) == isnan(second)) return;
#pragma unroll 1
  for (int feature = 0; feature < HeadDim; ++feature) store_one(out, feature, isnan(first) ? first : second);
  flush_writes(pdl);
}

}  // namespace jax_nvfp4
