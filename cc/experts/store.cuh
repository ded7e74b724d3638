// Stores the expert kernel's results, each in the row of its slot.
#pragma once

#include "experts/slots.cuh"
#include "matmul/epilogue.cuh"

namespace jax_nvfp4::experts {

// A warp's fragments. `output` is the lane's first, and `slots` are the groups'.
template <int Fragments>
__device__ __forceinline__ void scatter_fragments(const MatmulParams& p, const Epilogue& epilogue, int output,
                                                  RowTile rows, const int* slots,
                                                  const FragC (&sums)[Fragments]) {
  constexpr int kAtOnce = std::min(Fragments, 4);  // fragments whose slots are read together
  const bool is_f32 = p.out.dtype == Dtype::kF32;
  const int log_bytes = is_f32 ? 2 : 1, count = rows.end - rows.first, log_terms = p.two_terms;
  const uint32_t row_bytes = results_of(p.n, p.glu) << log_bytes;
  uint8_t* const column = static_cast<uint8_t*>(p.out.data) + (results_of(output, p.glu) << log_bytes);
  const int rows_left = output < p.n ? count - lane_row() : 0;
  const int* const own_slots = slots + ((rows.first + lane_row()) >> log_terms);

  // Calls `store(exists, address, sums)` for the lane's two outputs in each of its rows.
  const auto for_rows = [&](bool two_terms, auto store) {
#pragma unroll
    for (int first = 0; first < Fragments; first += kAtOnce) {
      if (8 * first >= count) break;
      const auto row_of = [&](int i) { return 8 * (first + i / 2) + i % 2; };
      const auto exists = [&](int i) { return row_of(i) < rows_left && !(two_terms && i % 2); };
      uint32_t own[2 * kAtOnce];
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) own[i] = exists(i) ? own_slots[row_of(i) >> two_terms] : 0;
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        store(exists(i), column + uint64_t{own[i]} * row_bytes,
              sums_of_row(sums[first + i / 2], i % 2, two_terms));
      }
    }
  };
  const auto store_one_if = [&](bool wanted, uint8_t* to, float value) {
    ptx::store_if(wanted && !is_f32, to, uint16_t(round_pair(value, 0, p.out.dtype)));
    ptx::store_if(wanted && is_f32, to, bit_cast<uint32_t>(value));
  };

  // An MLP's two products have code of their own, without the branches of the rest.
  if (!p.two_terms && p.stores_pairs && is_f32) {
    for_rows(false, [&](bool exists, uint8_t* to, float2 pair) {
      ptx::store_if(exists, to, epilogue.apply(pair, Glu::kNone, nullptr));
    });
  } else if (!p.two_terms && p.glu == Glu::kSilu && p.out.dtype == Dtype::kBf16) {
    for_rows(false, [&](bool exists, uint8_t* to, float2 pair) {
      ptx::store_if(exists, to, uint16_t(round_to<bf16>(epilogue.apply(pair, Glu::kSilu, nullptr).x, 0)));
    });
  } else {
    const bool has_second = p.glu == Glu::kNone && output + 1 < p.n;
    for_rows(p.two_terms, [&](bool exists, uint8_t* to, float2 pair) {
      const float2 results = epilogue.apply(pair, p.glu, nullptr);
      store_one_if(exists, to, results.x);
      store_one_if(exists && has_second, to + (1 << log_bytes), results.y);
    });
  }
}

// Fills the rows of the slots that no tile has. So many `warps` of each CTA share them out.
__device__ __forceinline__ void fill_unrouted(const MatmulParams& p, const Routing& routing, int warps) {
  const int results = results_of(p.n, p.glu), all_warps = gridDim.x * warps;
  const int warp = threadIdx.y % warps * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (int first = warp; first < routing.slots; first += 32 * all_warps) {
    const int slot = first + threadIdx.x * all_warps;
    const int id = slot < routing.slots ? __ldcg(routing.ids + slot) : 0;
    for (uint32_t left = __ballot_sync(ptx::kAllLanes, !is_routed(id, routing.experts)); left;
         left &= left - 1) {
      const int lane = __ffs(left) - 1;
      const float value = unrouted_result(__shfl_sync(ptx::kAllLanes, id, lane));
      const int64_t row = int64_t{first + lane * all_warps} * results;
#pragma unroll 1
      for (int i = threadIdx.x; i < results; i += 32) store_one(p.out, row + i, value);
    }
  }
}

}  // namespace jax_nvfp4::experts
