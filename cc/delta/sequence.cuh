// Which tokens of a call are real, and where their states and results are. Every slot is checked here.
#pragma once

#include "delta/rule.cuh"

namespace jax_nvfp4::delta {

// Loading one reads only what may be fetched early, and waits for nothing.
struct Sequence {
  int first_token;  // in the call
  int start;        // that token's position
  int slot, given_length;
  int tokens, capacity;  // of the call, and of the pool

  __device__ __forceinline__ static Sequence load(const Params& p, int sequence) {
    return {.first_token = sequence * p.tokens,
            .start = p.starts[sequence],
            .slot = p.slots[sequence],
            .given_length = p.lengths ? p.lengths[sequence] : p.tokens,
            .tokens = p.tokens,
            .capacity = p.capacity};
  }

  // The tokens that are not padding.
  __device__ __forceinline__ int length() const { return start < 0 ? 0 : max(0, min(given_length, tokens)); }
  // Whether token `t` advances a state.
  __device__ __forceinline__ bool is_live(int t) const { return has(slot) && t < length(); }
  __device__ __forceinline__ bool is_fresh() const { return start == 0; }
  __device__ __forceinline__ bool has(int any_slot) const { return uint32_t(any_slot) < uint32_t(capacity); }

  // Where a history keeps the input of token `t`, which is negative for one before the call.
  __device__ __forceinline__ int history_row(int t) const { return (uint32_t(start) + t) % kTaps; }
};

// What the caller said about the state after a token. It too is loaded without waiting.
struct Save {
  int named;

  __device__ __forceinline__ static Save load(const Params& p, int token) {
    return {p.save_slots ? p.save_slots[token] : -1};
  }

  __device__ __forceinline__ bool is_bad(const Params& p) const { return named >= p.capacity; }

  // For a live token: a slot of the pool, or a negative number for none.
  __device__ __forceinline__ int slot(const Params& p, const Sequence& sequence, int t) const {
    if (p.save_slots) return is_bad(p) ? -1 : named;
    return t == sequence.length() - 1 ? sequence.slot : -1;
  }
};

__device__ __forceinline__ float* column_at(const Params& p, int slot, int head, int column) {
  return p.recurrent + ((int64_t{slot} * p.value_heads.value + head) * kHeadDim + column) * kHeadDim;
}

__device__ __forceinline__ float* history_at(const Params& p, int slot, int row, int channel) {
  return p.history + (int64_t{slot} * kTaps + row) * p.channels() + channel;
}

// `first` is the lane's first feature of a head, here and below.
__device__ __forceinline__ void load_features(const float* first, Features& x) {
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) x[i] = first[32 * i];
}

__device__ __forceinline__ void store_features(float* first, const Features& x) {
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) first[32 * i] = x[i];
}

// The convolution's input for a token before the call, so for `t` from -3 to -1.
__device__ __forceinline__ void load_history(const Params& p, const Sequence& sequence, int t, int channel,
                                             Features& x) {
#pragma unroll
  for (float& feature : x) feature = 0;
  if (!sequence.is_fresh()) load_features(history_at(p, sequence.slot, sequence.history_row(t), channel), x);
}

// Branches once on a type, where `work` would do so for each element.
template <class Work>
__device__ __forceinline__ void with_constant(Dtype dtype, Work work) {
  if (dtype == Dtype::kBf16) {
    work(Dtype::kBf16);
  } else if (dtype == Dtype::kF32) {
    work(Dtype::kF32);
  } else {
    work(Dtype::kF16);
  }
}

// The bits of the convolution's input for a token of the call. Fetching them waits for nothing.
struct Input {
  uint32_t bits[kPerLane];

  template <class Reader = PlainReader>
  __device__ __forceinline__ static Input fetch(const Params& p, int token, int channel,
                                                Reader&& reader = {}) {
    Input input;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) input.bits[i] = reader.one(p.qkv.of(token), channel + 32 * i);
    return input;
  }

  __device__ __forceinline__ void widen(const Params& p, Features& x) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) x[i] = widen_one(bits[i], p.qkv.first.dtype);
  }
};

// The same for its taps.
struct Taps {
  uint4 bits[kPerLane];

  __device__ __forceinline__ static Taps fetch(const Params& p, int channel) {
    Taps taps;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) taps.bits[i] = fetch_four(p.conv, (channel + 32 * i) * kTaps);
    return taps;
  }

  __device__ __forceinline__ void widen(const Params& p, float4 (&taps)[kPerLane]) const {
    with_constant(p.conv.dtype, [&](Dtype dtype) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) taps[i] = widen_four(bits[i], dtype);
    });
  }
};

// A warp stores one head's result. In place of `y`, padding gets zeros and a token with a bad slot NaN.
__device__ __forceinline__ void store_result(const Params& p, const Sequence& sequence, Save save, int t,
                                             int head, int lane, const Features& y) {
  const int64_t first = (int64_t{sequence.first_token + t} * p.value_heads.value + head) * kHeadDim + lane;
  const bool is_sound = sequence.is_live(t) && !save.is_bad(p);
  const float otherwise = t < sequence.length() ? NAN : 0;
  with_constant(p.out.dtype, [&](Dtype dtype) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      store_one({p.out.data, dtype}, first + 32 * i, is_sound ? y[i] : otherwise);
  });
}

}  // namespace jax_nvfp4::delta
