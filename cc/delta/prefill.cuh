// With several tokens a sequence, the kernels before and after the scan. In these, tokens are independent.
#pragma once

#include "delta/sequence.cuh"
#include "device/pdl.cuh"
#include "geometry.h"

namespace jax_nvfp4::delta {

constexpr int kPrefillWarps = 4;
constexpr int kRun = 8;  // tokens that a warp convolves, which share their loads
static_assert(kRun >= kTaps - 1, "only a sequence's first run reaches into its history");

__device__ __forceinline__ float* mixed_at(const Params& p, int token, int channel) {
  return p.mixed + int64_t{token} * p.channels() + channel;
}

// For `t` from -3 to -1.
__device__ __forceinline__ float* carried_at(const Params& p, int sequence, int t, int channel) {
  return p.carried + (int64_t{sequence} * (kTaps - 1) + t + kTaps - 1) * p.channels() + channel;
}

// The convolution, the norms of Q and K, and the gates. A warp takes one head of Q, K or V, for a run of
// tokens.
//
// It does not trigger the scan, whose few long CTAs would crowd onto whichever SMs were free first.
__global__ void __launch_bounds__(32 * kPrefillWarps) mix_kernel(Pdl pdl, const Params p) {
  wait_for_previous_kernel();
  const int lane = threadIdx.x % 32, item = blockIdx.x * kPrefillWarps + ptx::uniform(threadIdx.x / 32);
  const int runs = ceil_div(p.tokens, kRun), run = item / p.channel_heads(), head = item % p.channel_heads();
  const int index = run / runs, first = run % runs * kRun, channel = head * kHeadDim + lane;
  if (index >= p.sequences) return;
  const Sequence sequence = Sequence::load(p, index);
  if (!sequence.is_live(first)) return;

  // Row j has the input of token `first + j - 3`. Those outside the sequence repeat one that is inside.
  constexpr int kRows = kRun + kTaps - 1;
  const Taps tap_bits = Taps::fetch(p, channel);
  Input bits[kRows];
#pragma unroll
  for (int j = 0; j < kRows; ++j) {
    const int t = max(0, min(first + j - (kTaps - 1), sequence.length() - 1));
    bits[j] = Input::fetch(p, sequence.first_token + t, channel);
  }

  if (const int value_head = head - 2 * p.key_heads.value, t = first + lane;
      value_head >= 0 && lane < kRun && t < sequence.length()) {
    const int token = sequence.first_token + t;
    p.gates[int64_t{token} * p.value_heads.value + value_head] =
        GateInputs::fetch(p, token, value_head).gates(p, Save::load(p, token).slot(p, sequence, t));
  }

  float4 taps[kPerLane];
  Features inputs[kRows];
  tap_bits.widen(p, taps);
#pragma unroll
  for (int j = 0; j < kRows; ++j) bits[j].widen(p, inputs[j]);
  if (first == 0) {
#pragma unroll
    for (int j = 0; j < kTaps - 1; ++j) load_history(p, sequence, j - (kTaps - 1), channel, inputs[j]);
    // The last kernel reads this copy, since it may overwrite the history while it still needs it.
#pragma unroll
    for (int j = 0; j < kTaps - 1; ++j)
      store_features(carried_at(p, index, j - (kTaps - 1), channel), inputs[j]);
  }

#pragma unroll
  for (int j = 0; j < kRun; ++j) {
    Features mixed;
    mix(p, head, taps, inputs + j, mixed);
    if (first + j < sequence.length())
      store_features(mixed_at(p, sequence.first_token + first + j, channel), mixed);
  }
  flush_writes(pdl);
}

// The gated norm, and the histories of the states that are saved. A warp takes one value head of one token.
__global__ void __launch_bounds__(32 * kPrefillWarps) finish_kernel(Pdl pdl, const Params p) {
  trigger_next_kernel(pdl);
  wait_for_previous_kernel();
  const int lane = threadIdx.x % 32, item = blockIdx.x * kPrefillWarps + ptx::uniform(threadIdx.x / 32);
  const int token = p.value_heads.quotient(item), head = p.value_heads.remainder(item);
  const int index = token / p.tokens, t = token % p.tokens;
  if (index >= p.sequences) return;
  const Sequence sequence = Sequence::load(p, index);
  const Save save = Save::load(p, token);

  Features y = {};
  if (sequence.is_live(t)) {
    Features gains;
    load_features(mixed_at(p, token, (2 * p.key_heads.value + head) * kHeadDim + lane), y);
    NormInputs::fetch(p, token, head, lane).gated_gains(p, gains);
    rms_normalize(y, gains, p.eps);
  }
  store_result(p, sequence, save, t, head, lane, y);

  if (const int slot = save.slot(p, sequence, t); sequence.is_live(t) && slot >= 0) {
    // The token's warps share out the heads of Q, K and V.
    for (int channel = head * kHeadDim + lane; channel < p.channels();
         channel += p.value_heads.value * kHeadDim) {
#pragma unroll 1
      for (int earlier = t - (kTaps - 1); earlier <= t; ++earlier) {
        Features input;
        if (earlier < 0) {
          load_features(carried_at(p, index, earlier, channel), input);
        } else {
          Input::fetch(p, sequence.first_token + earlier, channel).widen(p, input);
        }
        store_features(history_at(p, slot, sequence.history_row(earlier), channel), input);
      }
    }
  }
  flush_writes(pdl);
}

}  // namespace jax_nvfp4::delta
