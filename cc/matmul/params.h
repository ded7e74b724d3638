// One matmul call, as the kernels see it.
//
// The weight is the MMA's A operand, so a kernel computes the transposed product: the MMA's rows are outputs,
// and its columns are rows of activations. The code speaks of the product as users see it: *outputs* (N),
// *inputs* (K) and *rows* (M). Where activations are split into two terms, M counts each term as a row.
#pragma once

#include <string_view>

#include "device/arrays.h"
#include "device/divisor.h"
#include "rowwise/norm.h"

namespace jax_nvfp4 {

// The kernels count inputs, outputs and tiles in 32 bits, and bytes in 64.
constexpr int64_t kLargestSide = int64_t{1} << 29;
constexpr int64_t kLargestWeight = int64_t{1} << 38;

// A packed weight. In a stack of weights, each array has a leading axis more, and so has the bias.
struct Weight {
  const uint8_t* packed;  // [N / 64, K / 128, 4 tiles]
  const float* scale;     // the global scale: [1] or [n]
  bool scale_per_output;
  int row_length;  // of a float32 weight, which is not tiled
};

// A gated linear unit makes one result of outputs 2i and 2i + 1: activation(first) * second.
enum class Glu : uint8_t { kNone, kSilu, kGelu, kClampedSilu };
constexpr std::string_view kGluNames[] = {"none", "silu", "gelu", "clamped_silu"};

// How many results a number of outputs makes; or the result in which an output ends.
constexpr int results_of(int outputs, Glu glu) { return glu == Glu::kNone ? outputs : outputs >> 1; }

// Where a kernel's 16-bit activations come from. Only the warpgroup kernel can make them itself.
enum class ActivationSource : int { kCopied, kSplitIntoTerms, kNormalized };

struct MatmulParams {
  Floats x;  // [rows, k]; or its terms, [2 * rows, k], once a kernel before has split it
  Weight w;
  Floats bias;           // [n]
  Floats out;            // [rows, results_of(n, glu)]
  const void* residual;  // like `out`, or null. It excludes a GLU.
  int n, k;              // k is a multiple of 8
  Glu glu;
  Norm norm;         // of `x`
  Floats addend;     // [rows, n], which joins the sums before a GLU
  int addend_pitch;  // elements from one of its rows to the next

  // `launch_plan` sets the rest.
  bool two_terms;
  bool stores_pairs;  // whether a lane's two outputs are one aligned pair in `out`
  ActivationSource source;
};

// Which weight of a stack each slot of `expert_matmul` takes.
struct Routing {
  const int32_t* ids;  // [slots]
  int slots, experts;
  Divisor slots_per_input;  // that share a row of `x`
  // Whether the ids, and any groups made of them, are complete when the kernel starts. If so, it fetches
  // weights before it waits for the kernel before.
  bool ids_are_ready;
};

// `fused_qkv`'s arrays of three are indexed by the *projection*.
enum Projection : int { kQuery, kKey, kValue };

// What `fused_qkv` does with the outputs in place of storing them.
struct Heads {
  Weight w[3];
  int first_output[4];      // of each projection; the last is n
  Floats out[3];            // [rows, q_heads * head_dim], and the caches as [capacity, kv_heads * head_dim]
  const float* divisor[3];  // a scalar, or null
  Floats gain[3];           // [head_dim], for RMSNorm; or absent
  const float *cos, *sin;   // [rows, head_dim / 2], or null
  const uint32_t* slots;    // [rows, slot_words]: int32, or the halves of int64
  int capacity, slot_words, head_dim;
  float eps, inverse_head_dim;
  bool joined;  // whether the three weights are parts of one

  constexpr int projection_of(int output) const {
    return (output >= first_output[kKey]) + (output >= first_output[kValue]);
  }
  constexpr int outputs_of(int projection) const {
    return first_output[projection + 1] - first_output[projection];
  }
};

// Takes the place of `Heads` in the kernels of a plain matmul.
struct NoHeads {};

// Q, K and V that are already projected: float32 rows, `pitch` elements apart.
struct Projected {
  const float* values[3];
  int pitch[3];
};

}  // namespace jax_nvfp4
