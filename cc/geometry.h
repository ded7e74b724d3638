// The sizes that the packed layout, the kernels and the launch plan agree on.
#pragma once

namespace jax_nvfp4 {

constexpr int kTileN = 16;    // outputs of a tile: one warp's MMA
constexpr int kBlockN = 64;   // outputs of a block: four adjacent tiles, one warpgroup's MMA
constexpr int kChunkK = 128;  // inputs of both
constexpr int kSteps = kChunkK / 16;
constexpr int kTilesPerBlock = kBlockN / kTileN;
constexpr int kChunkRowBytes = 2 * kChunkK;           // one row of activations for one chunk
constexpr int kPaddedRowBytes = kChunkRowBytes + 16;  // the same, where `ldmatrix` reads it
constexpr int kFragmentBytes = 32 * 16;               // a warp's sums for 16 outputs and 8 rows
constexpr int kSwizzleBytes = 1024;                   // after which the activations' swizzle repeats

constexpr int kNormPiece = 32 * 8;  // features whose squares one warp adds up

template <class Int>
constexpr Int ceil_div(Int a, int b) {
  return (a + b - 1) / b;
}

}  // namespace jax_nvfp4
