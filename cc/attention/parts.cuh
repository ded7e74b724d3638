// Attention for heads that are too long for one warp, in decode and in prefill.
//
// A CTA has 16 rows, and each of its warps has one *part* of their head: 128 features of the queries, the
// keys, the values and the outputs. A warp copies what it multiplies, as in `stream_kernel`. The warps meet
// once a step, to add up their parts of the logits from left to right. Each then works out the same softmax.
#pragma once

#include "attention/partials.cuh"
#include "attention/queries.cuh"
#include "attention/totals.cuh"

namespace jax_nvfp4 {

// It holds one step. The next keys arrive while it multiplies the values, and the next values while it does
// the keys. Hopper's SMs have room for two, and so have 64 to 128 KB in flight.
template <class Layout>
struct PartsMemory {
  static constexpr int kParts = Layout::kParts, kStepBytes = Layout::kStep * Layout::kTokenBytes;
  uint8_t keys[kParts][kStepBytes];  // and then the part's logits, as a `FragC` for every eight tokens
  uint8_t values[kParts][kStepBytes];
  uint8_t queries[kParts][Layout::kQueryBytes];
  float factors[kParts][kWarpRows];
  bool spoiled[kParts][kWarpRows];
};

// Makes each warp's part of the logits into their sum. They pass through the keys' place, which is free
// after.
template <class Layout, int Tiles>
__device__ __forceinline__ void add_up_parts(FragC (&logits)[Tiles], PartsMemory<Layout>& memory) {
  static_assert(Tiles * kFragmentBytes <= PartsMemory<Layout>::kStepBytes);
  const auto shared = [&](int part, int tile) -> FragC& {
    return reinterpret_cast<FragC*>(memory.keys[part] + tile * kFragmentBytes)[threadIdx.x % 32];
  };
  __syncwarp();  // the warp has read its keys
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) shared(Layout::part(), tile) = logits[tile];
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    logits[tile] = shared(0, tile);
#pragma unroll
    for (int part = 1; part < Layout::kParts; ++part) logits[tile] = add(logits[tile], shared(part, tile));
  }
  __syncthreads();
}

// Launched with a grid of (sequences * kv_heads * tiles of rows, CTAs that take turns at the spans). Without
// `partials`, one CTA takes all the spans, and merges them itself. Late queries have the most to do, and go
// first.
template <class Layout>
__global__ void __launch_bounds__(32 * Layout::kParts, 2)
    parts_kernel(Pdl pdl, const __grid_constant__ AttentionParams p) {
  constexpr int kStep = Layout::kStep, kSpan = Layout::kSpan, kSlices = Layout::kSlices;
  extern __shared__ __align__(128) uint8_t parts_memory[];
  auto& memory = *reinterpret_cast<PartsMemory<Layout>*>(parts_memory);
  const int lane = threadIdx.x % 32, part = ptx::uniform(Layout::part()), own_row = lane / 4;
  const uint32_t keys = ptx::shared_address(memory.keys[part]);
  const uint32_t values = ptx::shared_address(memory.values[part]);
  const uint32_t queries = ptx::shared_address(memory.queries[part]);

  // While the kernel before still runs: what the rows see, and the first step's pages. Every warp has the
  // same rows, and so takes the same steps and barriers.
  trigger_next_kernel(pdl);
  const int sequence_heads = p.sequences * p.kv_heads.value;
  const int row_tile = (gridDim.x - 1 - blockIdx.x) / sequence_heads;
  const Rows rows(p, blockIdx.x % sequence_heads, row_tile * kWarpRows, kWarpRows);
  const Range seen[] = {visible_in_round(p, rows.position(own_row), kSpan),
                        visible_in_round(p, rows.position(own_row + 8), kSpan)};
  const Range wanted = seen_by_any(seen);
  const Range unmasked = seen_by_all({own_row < rows.count ? seen[0] : wanted,  // of the rows that exist
                                      own_row + 8 < rows.count ? seen[1] : wanted});
  int start = first_own_span<Layout>(wanted) * kSpan;
  if (start <= wanted.last) start = max(start, wanted.first / kStep * kStep);
  TokenCopier<Layout, kStep, 32> copier;
  copier.look_up(rows, start);
  const float scale = logit_scale(p);
  wait_for_previous_kernel();

  // Start the first step's copies, and convert the queries meanwhile. Each part has factors of its own.
  float2 factors = {};
  if (start <= wanted.last) {
    copier.copy_keys(rows, start, wanted, keys);
    copier.copy_values(rows, start, wanted, values);
    factors = write_queries<Layout>(rows, 0, scale, queries, memory.factors[part]);
  }

  Totals<Layout, kSlices> totals;
#pragma unroll 1
  while (start <= wanted.last) {
    const int span = start / kSpan;
    SpanSums<Layout, kSlices> sums;
#pragma unroll 1
    do {
      int next = start + kStep;
      if (next % kSpan == 0) next += (gridDim.y - 1) * kSpan;  // past the other CTAs' spans
      copier.look_up(rows, next);

      // The logits, after which the next keys may come. An empty group keeps the waits' counts the same.
      const bool all_seen = unmasked.covers(start, kStep);
      wait_for_keys(copier, all_seen, keys, values);
      __syncwarp();
      FragC logits[kStep / 8];
      multiply_keys<Layout>(logits, p.q.dtype, queries, keys, 0);
      to_logits(logits, factors);
      add_up_parts(logits, memory);
      if (next <= wanted.last) {
        copier.copy_keys(rows, next, wanted, keys);
      } else {
        ptx::cp_async_commit();
      }

      // The softmax and the values, after which the next values may come.
      const float2 step_max = cap_and_mask(p, logits, seen, start, all_seen);
      sums.add(logits, step_max, values, 0, [] {
        ptx::cp_async_wait<1>();
        __syncwarp();
      });
      __syncwarp();
      if (next <= wanted.last) copier.copy_values(rows, next, wanted, values);
      start = next;
    } while (start % kSpan && start <= wanted.last);

    if (p.partials) {
      write_partials(rows, seen, span, sums.slices, part * kSlices, 1, sums.row_max, sums.row_sums);
    } else {
      totals.add(sums);
    }
  }
  if (p.partials) return;

  // A row that is spoiled in one part is so in all.
  if (p.gate) totals.apply_gate(rows, own_row, part * kSlices);
  bool spoiled[] = {totals.is_spoiled(0), totals.is_spoiled(1)};
  if (lane % 4 == 0) {
    memory.spoiled[part][own_row] = spoiled[0];
    memory.spoiled[part][own_row + 8] = spoiled[1];
  }
  __syncthreads();
#pragma unroll
  for (const auto& in_part : memory.spoiled) {
    spoiled[0] |= in_part[own_row];
    spoiled[1] |= in_part[own_row + 8];
  }
  totals.store(rows, own_row, part * kSlices, spoiled);
  flush_writes(pdl);
}

}  // namespace jax_nvfp4
