// The recurrence over a sequence's tokens, with the state in registers.
//
// A CTA takes a quarter of one value head's columns, so one sequence of 32 heads fills 128 SMs. Each
// scheduler then has a single scanning warp, whose every instruction and stall adds to the time. So a
// producer warp does the copying.
#pragma once

#include "delta/prefill.cuh"

namespace jax_nvfp4::delta {

constexpr int kScanWarps = 4, kScanThreads = 32 * (kScanWarps + 1);  // the producer is the last
constexpr int kLaneColumns = 2;
// The lanes that hold the same part of different columns are adjacent, which halves the cost of their 16-byte
// loads of the same q and k from shared memory.
constexpr int kPartStride = 32 / kParts;
constexpr int kWarpColumns = kPartStride * kLaneColumns;
constexpr int kScanColumns = kScanWarps * kWarpColumns;  // of a CTA
constexpr int kScanCtas = kHeadDim / kScanColumns;       // of a head
constexpr int kStageTokens = 16;

struct StagedToken {
  float q[kHeadDim], k[kHeadDim], v[kScanColumns];
  Gates gates;
};

// One token's shares of S . q, as [part][column of the warp]. The padding keeps four tokens on different
// banks.
using Shares = float[(kParts + 1) * kWarpColumns];

struct ScanShared {
  StagedToken stages[2]
                    [kStageTokens + 1];  // the scan looks one key ahead, and drops what it makes of the last
  alignas(16) Shares shares[kScanWarps][kStageTokens];
};

// What one CTA scans.
struct ScanItem {
  Sequence sequence;
  int head, first_column;

  // Its columns of the first token's V.
  __device__ __forceinline__ float* values(const Params& p) const {
    return mixed_at(p, sequence.first_token, (2 * p.key_heads.value + head) * kHeadDim + first_column);
  }
};

// The producer fills one stage while the others scan the other. All meet once a stage, when it has landed.
__device__ __forceinline__ void produce(const Params& p, const ScanItem& item, ScanShared& shared) {
  const int lane = threadIdx.x % 32, first_token = item.sequence.first_token;
  const float* q = mixed_at(p, first_token, p.key_head(item.head) * kHeadDim + 4 * lane);
  const float* k = q + p.key_heads.value * kHeadDim;
  const float* v = item.values(p) + 4 * lane;
  const Gates* gates = p.gates + int64_t{first_token} * p.value_heads.value + item.head;

  for (int left = item.sequence.length(), turn = 0; left > 0; left -= kStageTokens, turn ^= 1) {
#pragma unroll 1
    for (int t = 0; t < min(left, kStageTokens); ++t) {
      const StagedToken& token = shared.stages[turn][t];
      ptx::cp_async(true, ptx::shared_address(token.q) + 16 * lane, q);
      ptx::cp_async(true, ptx::shared_address(token.k) + 16 * lane, k);
      ptx::cp_async(lane < kScanColumns / 4, ptx::shared_address(token.v) + 16 * lane, v);
      ptx::cp_async(lane == 0, ptx::shared_address(&token.gates), gates);
      q += p.channels();
      k += p.channels();
      v += p.channels();
      gates += p.value_heads.value;
    }
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    ptx::sync_cta();
  }
}

// Advances the state through the tokens `first` to `end - 1` of a stage. `column` is the lane's first in the
// CTA.
//
// The chain from one token to the next is: sum S . k over the parts, add the change, multiply by the next
// key. The product with q is put off to the next token, where it and the decay fill the waits for that sum's
// shuffles.
__device__ __forceinline__ void advance(Part (&state)[kLaneColumns], const StagedToken* stage, int first,
                                        int end, int part, int column, Shares* shares) {
  static_assert(kLaneColumns == 2);
  const auto own_shares = [&](int t) -> float2& {
    return reinterpret_cast<float2*>(shares[t])[threadIdx.x % 32];
  };
  Part k = Part::load(stage[first].k, part), q;
  float recalled[kLaneColumns] = {state[0].dot(k), state[1].dot(k)};

  const auto take_token = [&](int t, bool follows_another) {
    const float2 v = *reinterpret_cast<const float2*>(stage[t].v + column);
    const float decay = stage[t].gates.decay, beta = stage[t].gates.beta;
    const Part next_k = Part::load(stage[t + 1].k, part);
    float2 last_result;
    sum_over_parts<kPartStride>(recalled, [&](int level) {
      if (level == 0 && follows_another) last_result = {state[0].dot(q), state[1].dot(q)};
      if (level == 1) state[0].scale(decay);
      if (level == 2) state[1].scale(decay);
    });
    if (follows_another) own_shares(t - 1) = last_result;
    q = Part::load(stage[t].q, part);
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) {
      state[c].add(change(decay, beta, c ? v.y : v.x, recalled[c]), k);
      recalled[c] = state[c].dot(next_k);
    }
    k = next_k;
  };

  take_token(first, false);
#pragma unroll 3  // which divides the rest of a whole stage
  for (int t = first + 1; t < end; ++t) take_token(t, true);
  own_shares(end - 1) = {state[0].dot(q), state[1].dot(q)};
}

__device__ __forceinline__ void scan(const Params& p, const ScanItem& item, ScanShared& shared) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, part = lane / kPartStride;
  const int column = warp * kWarpColumns + lane % kPartStride * kLaneColumns;  // in the CTA
  const auto own_column = [&](int slot, int c) {
    return column_at(p, slot, item.head, item.first_column + column + c);
  };

  Part state[kLaneColumns] = {};
  if (!item.sequence.is_fresh()) {
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) state[c] = Part::load(own_column(item.sequence.slot, c), part);
  }

  // After each stage, a lane sums the results of four columns for one token. They replace the token's V, of
  // which only this CTA reads these columns.
  static_assert(kStageTokens * kWarpColumns == 4 * 32);
  const int own_token = lane / 2, four = lane % 2 * 4;
  float* results = item.values(p) + int64_t{own_token} * p.channels() + warp * kWarpColumns + four;

  for (int left = item.sequence.length(), turn = 0; left > 0; left -= kStageTokens, turn ^= 1) {
    ptx::sync_cta();
    const StagedToken* const stage = shared.stages[turn];
    const int count = min(left, kStageTokens);

    // Go from one token whose state is saved to the next. Most stages have none.
    uint32_t saved = __ballot_sync(ptx::kAllLanes, lane < count && stage[lane].gates.save_slot >= 0);
    for (int done = 0; done < count; saved &= saved - 1) {
      const int end = saved ? __ffs(saved) : count;
      advance(state, stage, done, end, part, column, shared.shares[warp]);
      done = end;
      if (!saved) break;
#pragma unroll
      for (int c = 0; c < kLaneColumns; ++c)
        state[c].store(own_column(stage[end - 1].gates.save_slot, c), part);
    }
    __syncwarp();

    if (own_token < count) {
      float4 shares[kParts];
#pragma unroll
      for (int j = 0; j < kParts; ++j) {
        shares[j] =
            *reinterpret_cast<const float4*>(shared.shares[warp][own_token] + j * kWarpColumns + four);
      }
      *reinterpret_cast<float4*>(results) = sum_of_parts(shares);
    }
    results += kStageTokens * p.channels();
  }
}

__global__ void __launch_bounds__(kScanThreads, 3) scan_kernel(Pdl pdl, const Params p) {
  extern __shared__ __align__(16) uint8_t scan_bytes[];
  ScanShared& shared = *reinterpret_cast<ScanShared*>(scan_bytes);

  trigger_next_kernel(pdl);
  const int index = blockIdx.x / kScanCtas;
  const ScanItem item = {.sequence = Sequence::load(p, p.value_heads.quotient(index)),
                         .head = p.value_heads.remainder(index),
                         .first_column = int(blockIdx.x % kScanCtas) * kScanColumns};
  wait_for_previous_kernel();
  if (!item.sequence.is_live(0)) return;
  if (ptx::uniform(threadIdx.x / 32) == kScanWarps) {
    produce(p, item, shared);
  } else {
    scan(p, item, shared);
    flush_writes(pdl);
  }
}

}  // namespace jax_nvfp4::delta
