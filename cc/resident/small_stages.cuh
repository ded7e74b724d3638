// The stages that take nothing from the ring. Most run a kernel's body, with a team in the place of its CTA.
#pragma once

#include "attention/partials.cuh"
#include "delta/decode.cuh"
#include "matmul/float32.cuh"
#include "matmul/heads.cuh"
#include "resident/polling.cuh"
#include "rowwise/general_norm.cuh"
#include "rowwise/route.cuh"
#include "rowwise/terms.cuh"

namespace jax_nvfp4::resident {

// Calls `work(item, team)` for the team's items. Every CTA gets one before any gets a second.
template <int Threads, class Work>
__device__ __forceinline__ void for_items(const Stage& stage, Work work) {
  const Team<Threads> team(stage);
  const int first = stage.rank + ptx::uniform(team.index()) * gridDim.x;
#pragma unroll 1
  for (int item = first; item < stage.items; item += team.kCount * gridDim.x) {
    if (item > first) team.sync();  // the last one's shared memory has been read
    work(item, team);
  }
}

// The same, where each row is so many items: `work(row, index in the row, team)`.
template <class Work>
__device__ __forceinline__ void for_rows(const Stage& stage, int row_items, Work work) {
  for_items<kSmallTeam>(stage, [&](int item, auto team) { work(item / row_items, item % row_items, team); });
}

static __device__ __noinline__ void run_norm(int index) {
  const RmsNormParams& p = stage_at(index).norm;
  float* const piece_sums = &ptx::shared_as<float>(workspace());
  for_items<kConsumerThreads>(stage_at(index), [&](int row, auto team) {
    if (p.k % 8) return rms_norm_of_row<false, false>(p, row, piece_sums, team);
    if (p.x.dtype != Dtype::kF32 || p.out.dtype != Dtype::kF32)
      return rms_norm_of_row<true, false>(p, row, piece_sums, team);
    rms_norm_of_row<true, true>(p, row, piece_sums, team);
  });
}

static __device__ __noinline__ void run_terms(int index) {
  const SplitTermsParams& p = stage_at(index).terms;
  for_rows(stage_at(index), ceil_div(p.k, 4 * kSmallTeam), [&](int row, int item, auto team) {
    team.wait_for_operands();
    split_features(p, row, 4 * (item * kSmallTeam + team.thread()));
  });
}

static __device__ __noinline__ void run_heads(int index) {
  const HeadsStage& s = stage_at(index).heads;
  for_rows(stage_at(index), ceil_div(s.heads.first_output[3], 8 * kSmallTeam),
           [&](int row, int item, auto team) {
             float* const warp_sums = &ptx::shared_as<float>(workspace()) + team.index() * kSmallTeam / 32;
             finish_projected_slice(s.from, s.heads, s.angles, row, item * kSmallTeam + team.thread(),
                                    warp_sums, team);
           });
}

static __device__ __noinline__ void run_float32(int index) {
  constexpr int kItemOutputs = kSmallTeam / 32 * kFloat32Outputs;
  const Float32Stage& s = stage_at(index).float32;
  for_rows(stage_at(index), ceil_div(s.p.n, kItemOutputs), [&](int row, int item, auto team) {
    const int output = item * kItemOutputs + team.thread() / 32 * kFloat32Outputs;
    multiply_float32_rows<1, kFloat32Outputs>(s.p, s.routing, s.rows, row, output, /*stride=*/s.p.n,
                                              [&] { team.wait_for_operands(); });
  });
}

static __device__ __noinline__ void run_combine(int index) {
  const experts::CombineParams& p = stage_at(index).combine;
  for_rows(stage_at(index), ceil_div(p.length, kSmallTeam), [&](int token, int item, auto team) {
    team.wait_for_operands();
    const int column = item * kSmallTeam + team.thread();
    if (column < p.length) experts::combine_columns<1>(p, token, column);
  });
}

template <int HeadDim, int Batch>
static __device__ __noinline__ void merge_heads(int index) {
  const AttentionParams& p = stage_at(index).spans.p;
  for_items<HeadDim>(stage_at(index),
                     [&](int head, auto team) { merge_spans<HeadDim, Batch, 1>(p, head, team); });
}

__device__ __forceinline__ void run_merge(int index) {
  const AttentionParams& p = stage_at(index).spans.p;
  with_head_dim(p, [&]<int HeadDim>() -> void {
    p.spans <= 8 ? merge_heads<HeadDim, 8>(index) : merge_heads<HeadDim, 16>(index);
  });
}

static __device__ __noinline__ void run_delta(int index) {
  const delta::Params& p = stage_at(index).delta;
  for_items<kConsumerThreads>(stage_at(index), [&](int head, auto team) {
    delta::decode_head<kConsumerThreads, 1, false>(p, head, 0, delta::StateLoad::kBeforeWait,
                                                   ptx::shared_as<delta::DecodeShared>(workspace()), team);
  });
}

// The ids of `route_row`, as soon as they can be had. Each round takes the largest key that is left, with the
// lowest id among equals.
template <int Held>
static __device__ __noinline__ void choose_experts(int index) {
  const Stage& stage = stage_at(index);
  const RouteParams p = stage.routes;
  if (warp() >= p.rows) return;
  int32_t* const ids = control().ids + warp() * (p.top_k + p.shared);
  for (int i = lane(); i < p.shared; i += 32) ids[p.top_k + i] = p.experts + i;

  const float* const logits = static_cast<const float*>(p.logits.data) + warp() * (p.experts + p.shared);
  float held[Held];
  Team<32>(stage).read_operands([&](PollingReader& reader) {
#pragma unroll
    for (int i = 0; i < Held; ++i) held[i] = reader.at(logits + min(32 * i + lane(), p.experts - 1));
  });
  uint32_t keys[Held];
#pragma unroll
  for (int i = 0; i < Held; ++i) keys[i] = 32 * i + lane() < p.experts ? key_of(held[i]) : 0;

#pragma unroll 1
  for (int round = 0; round < p.top_k; ++round) {
    uint32_t own_key = keys[0], own = lane();
#pragma unroll
    for (int i = 1; i < Held; ++i) {
      if (keys[i] > own_key) own = 32 * i + lane();
      own_key = max(own_key, keys[i]);
    }
    const uint32_t best_key = __reduce_max_sync(ptx::kAllLanes, own_key);
    const uint32_t chosen = __reduce_min_sync(ptx::kAllLanes, own_key == best_key ? own : UINT32_MAX);
#pragma unroll
    for (int i = 0; i < Held; ++i) keys[i] = 32 * i + lane() == chosen ? 0 : keys[i];
    ids[round] = chosen;
  }
}

__device__ __forceinline__ void run_choose(int index) {
  with_held_keys(stage_at(index).routes.experts, [&]<int Held>() -> void { choose_experts<Held>(index); });
}

}  // namespace jax_nvfp4::resident
