// The sizes that both `wgmma` kernels share.
#pragma once

#include "geometry.h"

namespace jax_nvfp4 {

// A pipeline has room for so many pairs of `full` and `empty` mbarriers, and for two more mbarriers.
constexpr int kMaxBarrierPairs = 16;
constexpr int kBarrierBytes = 8 * (2 * kMaxBarrierPairs + 2);

// `fused_qkv`'s sums reach the heads' epilogue in *lines* of shared memory. A line has two rows' sums for
// some blocks, and is padded against bank conflicts.
constexpr int line_bytes(int blocks) { return 2 * 4 * kBlockN * blocks + 32; }

}  // namespace jax_nvfp4
