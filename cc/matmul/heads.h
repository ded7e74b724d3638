// `fused_qkv` for heads that the matmul kernels' own epilogue does not take: those that RoPE turns only in
// part, and those that are longer than a warp's slices.
#pragma once

#include "matmul/matmul.h"

namespace jax_nvfp4 {

constexpr int kLongestFusedHead = 256;

// The `gain` of heads that have a norm without gains. That of heads without a norm is `Floats{}`.
constexpr Floats kUnitGains = {nullptr, Dtype::kF32};
constexpr bool has_norm(Floats gain) { return gain.data || gain.dtype == Dtype::kF32; }

// `angles` is the length of a row of `cos` and `sin`, and so how far apart the features of a pair are.
constexpr bool are_plain_heads(int head_dim, int angles) {
  return head_dim <= kLongestFusedHead && 2 * angles == head_dim;
}

// As `fused_qkv` and `finish_heads`, for any heads. The epilogue is always a kernel of its own.
void project_any_heads(Queue& queue, const Format& format, int64_t rows, const MatmulParams& p,
                       const Heads& heads, int angles, const Scratch& scratch);
void finish_any_heads(Queue& queue, int64_t rows, Projected projected, const Heads& heads, int angles);

}  // namespace jax_nvfp4
