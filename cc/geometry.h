// The sizes that the packed weights, the kernels and the launch plans agree on.
//
// A weight has N outputs and K inputs. K is cut into *chunks* of 128 inputs. Within a chunk, 16 outputs are a
// *weight tile*, which one warp decodes, and four adjacent tiles are a *block*, which one warpgroup does.
#pragma once

namespace jax_nvfp4 {

constexpr int kTileN = 16;
constexpr int kBlockN = 64;
constexpr int kChunkK = 128;
constexpr int kTilesPerBlock = kBlockN / kTileN;
constexpr int kSteps = kChunkK / 16;  // MMA steps in a chunk

constexpr int kChunkRowBytes = 2 * kChunkK;           // one row of 16-bit activations, for one chunk
constexpr int kPaddedRowBytes = kChunkRowBytes + 16;  // the same, padded so that `ldmatrix` has no conflict
constexpr int kFragmentBytes = 32 * 16;               // a whole warp's `FragA` or `FragC`
constexpr int kSwizzleBytes = 1024;                   // after which TMA's 128-byte swizzle repeats

template <class Int>
constexpr Int ceil_div(Int a, int b) {
  return (a + b - 1) / b;
}

template <class Int>
constexpr Int round_up(Int a, int multiple) {
  return ceil_div(a, multiple) * multiple;
}

}  // namespace jax_nvfp4
