// The gated delta rule, with its convolution and its gated norm. `jax_nvfp4/_ops/delta_reference.py` is the
// specification.
//
// One token a sequence takes one kernel (`decode.cuh`). More take three (`prefill.cuh` and `scan.cuh`), so
// that the loop over the tokens holds nothing but the recurrence. All take their arithmetic from `rule.cuh`,
// so a token has the same bits either way.
#pragma once

#include "device/arrays.h"
#include "device/divisor.h"
#include "device/queue.h"

namespace jax_nvfp4::delta {

constexpr int kHeadDim = 128;  // of keys and of values
constexpr int kTaps = 4;       // of the convolution

// Some features of every token, in an array that may hold others too.
struct Projection {
  Floats first;
  int row_bytes;

  constexpr Floats of(int token) const {
    return {static_cast<uint8_t*>(first.data) + int64_t{token} * row_bytes, first.dtype};
  }
};

// What the recurrence needs for one token of one value head, besides Q, K and V.
struct alignas(16) Gates {
  float decay, beta;
  int save_slot;  // which gets the state after this token; negative for none
};

// The convolution runs over *channels*: the features of Q's heads, then of K's, then of V's. Tokens are
// numbered through the call, as `sequence * tokens + t`.
struct Params {
  Projection qkv, z, a, b;
  Floats conv;  // [channels, kTaps]
  Floats a_log, dt_bias, norm;
  Floats out;

  const int32_t *slots, *starts;
  const int32_t *lengths, *save_slots;  // optional

  // The pool. The input of position p is at p % kTaps of its history, so a decode step overwrites just the
  // one that it does not read, and the CTAs that share a key head need not wait for each other.
  float* recurrent;  // [capacity, value heads, values, keys]
  float* history;    // [capacity, kTaps, channels]
  int capacity;

  // Scratch, for more than one token a sequence.
  float* mixed;    // [all tokens, channels]: Q, K and V; the scan replaces V by its results
  Gates* gates;    // [all tokens, value heads]
  float* carried;  // [sequences, kTaps - 1, channels]: the inputs before the first token, oldest first

  int sequences, tokens;
  Divisor key_heads, value_heads;
  Divisor group;  // adjacent value heads that share a key head; one if the heads are tiled
  float eps;

  constexpr int channel_heads() const { return 2 * key_heads.value + value_heads.value; }
  constexpr int channels() const { return channel_heads() * kHeadDim; }
  constexpr int key_head(int head) const { return key_heads.remainder(group.quotient(head)); }
  constexpr bool is_first_of_its_key(int head) const { return head == key_head(head) * group.value; }
};

void gated_delta_rule(Queue& queue, const Params& p);

}  // namespace jax_nvfp4::delta
