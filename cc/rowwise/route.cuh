// One row's choice of experts, by one warp.
#pragma once

#include "device/arrays.cuh"
#include "rowwise/keys.cuh"
#include "rowwise/route.h"

namespace jax_nvfp4 {

// Each lane keeps its first `Held` keys in registers, and reads any others again in each round.
template <class Work>
constexpr void with_held_keys(int experts, Work work) {
  if (experts <= 32) return work.template operator()<1>();
  if (experts <= 128) return work.template operator()<4>();
  if (experts <= 256) return work.template operator()<8>();
  work.template operator()<16>();
}

// `ids` and `gates` are the row's, in any memory.
template <int Held>
__device__ __forceinline__ void route_row(const RouteParams& p, int64_t row, int32_t* ids, float* gates) {
  const int lane = threadIdx.x % 32, width = p.experts + p.shared;
  const Floats logits = p.logits.from(row * width);

  uint32_t held[Held];
#pragma unroll
  for (int i = 0; i < Held; ++i) held[i] = fetch_one(logits, min(32 * i + lane, width - 1));
#pragma unroll 1
  for (int i = lane; i < p.shared; i += 32) {  // the shared experts, while those loads are in flight
    ids[p.top_k + i] = p.experts + i;
    gates[p.top_k + i] = __frcp_rn(__fadd_rn(1, expf(-load_one(logits, p.experts + i))));
  }
#pragma unroll
  for (int i = 0; i < Held; ++i)
    held[i] = 32 * i + lane < p.experts ? key_of(widen_one(held[i], logits.dtype)) : 0;
  const auto for_keys = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < Held; ++i) visit(held[i], 32 * i + lane);
#pragma unroll 1
    for (int id = 32 * Held + lane; id < p.experts; id += 32) visit(key_of(load_one(logits, id)), id);
  };

  // Each round takes the best of those that come after the last choice. Lane j keeps round j's key; from the
  // 33rd round on, the gates' own memory does.
  uint32_t chosen_key = kNanKey, first_key = 0, own_key = 0;
  int chosen = -1;
#pragma unroll 1
  for (int round = 0; round < p.top_k; ++round) {
    // What is left has a smaller key, or the same key and a larger id. A branch here would cost more than all
    // else.
    const auto if_left = [&](uint32_t key, int id) { return key < chosen_key + (id > chosen) ? key : 0; };
    uint32_t best_key = 0, best = UINT32_MAX;
    for_keys([&](uint32_t key, int id) { best_key = max(best_key, if_left(key, id)); });
    best_key = __reduce_max_sync(ptx::kAllLanes, best_key);
    for_keys([&](uint32_t key, int id) { best = min(best, if_left(key, id) == best_key ? id : UINT32_MAX); });
    chosen = __reduce_min_sync(ptx::kAllLanes, best);
    chosen_key = best_key;
    if (round == 0) first_key = chosen_key;
    if (round == lane) own_key = chosen_key;
    if (round % 32 == lane) {
      ids[round] = chosen;
      if (round >= 32) gates[round] = logit_of(chosen_key);
    }
  }

  // The softmax.
  const auto exponential = [&](float logit) { return expf(__fsub_rn(logit, logit_of(first_key))); };
  const float own = lane < p.top_k ? exponential(logit_of(own_key)) : 0;
  float sum = 0;
  if (p.normalize) {
    sum = own;
    for (int round = 32 + lane; round < p.top_k; round += 32) sum = __fadd_rn(sum, exponential(gates[round]));
  } else {
    for_keys([&](uint32_t key, int) { sum = __fadd_rn(sum, key ? exponential(logit_of(key)) : 0); });
  }
  sum = sum_over_lanes(sum);
  if (lane < p.top_k) gates[lane] = __fdiv_rn(own, sum);
  for (int round = 32 + lane; round < p.top_k; round += 32)
    gates[round] = __fdiv_rn(exponential(gates[round]), sum);
}

}  // namespace jax_nvfp4
