// The main loop of both `wgmma` kernels: a warp's sums over one segment.
//
// It reads chunks from a `Cursor` over a ring in shared memory:
//
//   wait(half)          until that half of the chunk's activations is there, and with the first the weights
//   tile()              the address of the warp's weights
//   activations(half)   the address of 64 inputs, divided by 16
//   release(half)       frees what came before that half
//   advance()           to the next chunk
#pragma once

#include "matmul/epilogue.cuh"
#include "mma.cuh"
#include "ptx.cuh"

namespace jax_nvfp4 {

// `Tight` holds fewer decoded weights at a time, to leave registers for the sums. `Eager` waits for each
// chunk's products and frees it at once, which keeps one more in flight. Otherwise the last chunk is the
// caller's to release.
template <class Format, bool Tight, bool Eager, class Cursor, int Fragments>
__device__ __forceinline__ void consume(Cursor& cursor, int chunks, float4 (&sums)[Fragments]) {
  constexpr int kWeightTerms = Format::kWeightTerms, kHalf = kSteps / 2;
  constexpr bool kGrouped = Format::kScaleSteps > 0;
  // MMA steps per commit. Two such batches of decoded weights are live at once.
  constexpr bool kUndecoded = sizeof(Format::Tile::codes) == 16 * kSteps;  // loaded where the MMA reads them
  constexpr int kBatch = kGrouped ? (kWeightTerms * Fragments <= 2 ? 4 : 2)
                                  : (Tight && !(kUndecoded && kWeightTerms == 1) ? 2 : 4) / kWeightTerms;
  constexpr int kScaleSteps = kGrouped ? Format::kScaleSteps : kBatch, kGroups = kBatch / kScaleSteps;
  // MMA steps per load of packed weights: half a tile where registers are short.
  constexpr int kLoadSteps = Format::Tile::kBytes > 2048 || Tight ? kHalf : kSteps;
  static_assert(kSteps / kBatch % 2 == 0, "batches alternate between two sets of registers");

  uint32_t a[2][kBatch][kWeightTerms][4];
  float4 unscaled[kGroups][kWeightTerms][kGrouped ? Fragments : 1] = {};  // of the batch in flight
  float2 factors[kGroups][kWeightTerms] = {};
  const auto scale_groups = [&] {
#pragma unroll
    for (int i = 0; i < kGrouped * kGroups * kWeightTerms; ++i) {
      auto& group = unscaled[i / kWeightTerms][i % kWeightTerms];
      ptx::pin(group);
#pragma unroll
      for (int f = 0; f < Fragments; ++f)
        add_scaled(sums[f], group[f], factors[i / kWeightTerms][i % kWeightTerms]);
    }
    ptx::pin(sums);
  };
  ptx::pin(sums);

  int c = 0;
#pragma unroll 1
  do {
    cursor.wait(0);
    typename Format::Tile packed;
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatch) {
      auto& batch = a[first / kBatch % 2];
      if (first % kLoadSteps == 0) packed.load(ptx::shared_pointer(cursor.tile()), threadIdx.x % 32);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        Format::decode(packed, first + i, batch[i]);
        ptx::pin(batch[i][0]);
        if (!kGrouped) ptx::pin(batch[i][kWeightTerms - 1]);
      }
      if (first == kHalf) cursor.wait(1);
      if constexpr (kGrouped) {
        ptx::wgmma_wait<0>();
        scale_groups();
      }
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatch * kWeightTerms; ++i) {
        const int step = first + i / kWeightTerms;
        const uint64_t b = ptx::swizzled_rows(cursor.activations(step / kHalf) + step % kHalf * 2);
        const auto& weights = batch[i / kWeightTerms][i % kWeightTerms];
        if constexpr (kGrouped) {
          ptx::wgmma<typename Format::Type>(unscaled[i / kWeightTerms / kScaleSteps][i % kWeightTerms],
                                            weights, b, step % kScaleSteps > 0);
        } else {
          ptx::wgmma<typename Format::Type>(sums, weights, b);
        }
      }
      ptx::wgmma_commit();
      if constexpr (kGrouped) {
#pragma unroll
        for (int g = 0; g < kGroups; ++g) Format::factors(packed, first + g * kScaleSteps, factors[g]);
      } else {
        ptx::wgmma_wait<1>();
      }
      // The batch before has finished, which frees its registers and perhaps its shared memory.
      if (first % kHalf == 0 && (first > 0 || (c > 0 && !Eager))) cursor.release(first / kHalf);
    }
    cursor.advance();
    if constexpr (Eager) ptx::wgmma_wait<0>(), cursor.release(0);
  } while (++c < chunks);
  ptx::wgmma_wait<0>();
  scale_groups();
}

}  // namespace jax_nvfp4
