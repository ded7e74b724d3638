// A lane's share of a tile of 16 outputs by 128 inputs, as `jax_nvfp4/_formats/layout.py` packs it.
//
// A format is a type that the main loops are instantiated with:
//
//   Type      bf16 or f16: what the tensor cores multiply
//   Tile      a Tile<bits per code, side words>
//   kWeightTerms    how many values of that type add up to one weight
//   kRescale     the power of two by which those values are too small
//   kFusesHeads    whether to build kernels with `fused_qkv`'s epilogue
//   decode(tile, step, a)   the A operands of one of the tile's 8 MMA steps, a[term][register]
//   kScaleSteps   zero; or the steps that share a scale, in a *grouped* format, which scales sums in float32
//   factors(tile, step, f)  there, what each term's sums over the group are multiplied by, f[term]
//
// Register i of a step belongs to the first or second output of the lane's pair, by i % 2. So do the low and
// high half of each side word.
#pragma once

#include "formats/pairs.cuh"
#include "geometry.h"

namespace jax_nvfp4 {

// Reads planes of 4 words per reader, then of 2, then of 1, so that no load has a bank conflict.
template <int Words, int Readers>
JAX_NVFP4_INLINE void load_planes(uint32_t* to, const uint32_t* from, int reader) {
  constexpr int kQuads = Words / 4 * 4, kPairs = Words / 2 * 2;
#pragma unroll
  for (int i = 0; i < kQuads; i += 4) {
    const uint4 words = reinterpret_cast<const uint4*>(from + i * Readers)[reader];
    to[i] = words.x, to[i + 1] = words.y, to[i + 2] = words.z, to[i + 3] = words.w;
  }
  if constexpr (kPairs > kQuads) {
    const uint2 words = reinterpret_cast<const uint2*>(from + kQuads * Readers)[reader];
    to[kQuads] = words.x, to[kQuads + 1] = words.y;
  }
  if constexpr (Words > kPairs) to[kPairs] = from[kPairs * Readers + reader];
}

// The defaults.
struct Policy {
  using Type = bf16;
  static constexpr int kWeightTerms = 1, kScaleSteps = 0;
  static constexpr float kRescale = 1;
  static constexpr bool kFusesHeads = false;
};

template <int Bits, int Side>
struct Tile {
  static constexpr int kCodeBits = Bits;
  static constexpr int kBytes = 4 * (32 * 2 * Bits + 8 * Side);
  static_assert(kBytes % 16 == 0, "tiles are copied 16 bytes at a time");

  uint32_t codes[2 * Bits];
  uint32_t side[Side ? Side : 1];

  JAX_NVFP4_INLINE void load(const void* tile, int lane) {
    const auto* words = static_cast<const uint32_t*>(tile);
    load_planes<2 * Bits, 32>(codes, words, lane);
    load_planes<Side, 8>(side, words + 32 * 2 * Bits, lane / 4);
  }
};

}  // namespace jax_nvfp4
