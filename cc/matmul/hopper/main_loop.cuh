// The main loop of both `wgmma` kernels: a warp's sums over one segment.
//
// A warp decodes a *batch* of MMA steps into registers while the tensor cores multiply the batch before. It
// reads chunks through a `Cursor` over a pipeline in shared memory, where a chunk's activations are two
// halves of 64 inputs:
//
//   wait(half)          until that half is there, and with the first half the weights
//   weight_tile()       the address of the warp's weights
//   activations(half)   that half's `descriptor_address`
//   release(half)       frees what came before that half
//   advance()           to the next chunk
#pragma once

#include "device/wgmma.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/plan.h"

namespace jax_nvfp4 {

struct MainLoopOptions {
  // Hold fewer decoded weights at a time, to leave registers for the sums.
  bool short_of_registers = false;
  // Wait for each chunk's MMAs and free it at once, which keeps one more chunk in flight. Otherwise the last
  // chunk is the caller's to release.
  bool release_eagerly = false;
};

// MMA steps per batch. Two batches of decoded weights are live at once.
constexpr int batch_steps(FormatTraits format, int fragments, MainLoopOptions options) {
  if (format.scales_sums())
    return format.weight_terms * fragments <= 2 ? 4 : 2;                     // its partial sums are live too
  const bool shorten = options.short_of_registers && !format.is_verbatim();  // those are loaded in place
  return (shorten ? 2 : 4) / format.weight_terms;
}

// MMA steps per read of packed weights from shared memory: half a tile, where a whole one is too many
// registers.
constexpr int load_steps(FormatTraits format, MainLoopOptions options) {
  const bool over_a_byte_per_weight = format.tile_bytes > kTileN * kChunkK;
  return over_a_byte_per_weight || options.short_of_registers ? kSteps / 2 : kSteps;
}

// For a format that scales sums: the sums of the *scale groups* in flight, and what they are to be multiplied
// by. A group is the `kScaleSteps` steps that share a scale, and may be shorter or longer than a batch.
template <class Format, int Batch, int Fragments>
struct ScaleGroups {
  static constexpr int kTerms = Format::kWeightTerms, kGroupSteps = Format::kScaleSteps;
  static constexpr int kCount = ceil_div(Batch, kGroupSteps);
  static_assert(Batch % kGroupSteps == 0 || kGroupSteps % Batch == 0);

  FragC unscaled[kCount][kTerms][Fragments] = {};
  float2 factors[kCount][kTerms] = {};

  static constexpr bool starts_at(int step) { return step % kGroupSteps == 0; }

  __device__ __forceinline__ void load_factors(const typename Format::Tile& packed, int first_step) {
#pragma unroll
    for (int g = 0; g < kCount; ++g) Format::factors(packed, first_step + g * kGroupSteps, factors[g]);
  }

  // Once their MMAs have finished.
  __device__ __forceinline__ void add_to(FragC (&sums)[Fragments]) {
#pragma unroll
    for (int i = 0; i < kCount * kTerms; ++i) {
      auto& group = unscaled[i / kTerms][i % kTerms];
      ptx::pin(group);
#pragma unroll
      for (int f = 0; f < Fragments; ++f) add_scaled(sums[f], group[f], factors[i / kTerms][i % kTerms]);
    }
  }
};

struct NoScaleGroups {};

template <class Format, MainLoopOptions Options, class Cursor, int Fragments>
__device__ __forceinline__ void multiply_segment(Cursor& cursor, int chunks, FragC (&sums)[Fragments]) {
  using Type = typename Format::Type;
  constexpr FormatTraits kTraits = kTraitsOf<Format>;
  constexpr bool kScalesSums = kTraits.scales_sums();
  constexpr int kTerms = Format::kWeightTerms, kHalfSteps = kSteps / 2;
  constexpr int kBatch = batch_steps(kTraits, Fragments, Options), kLoadSteps = load_steps(kTraits, Options);
  constexpr int kStepAddress = 2 * 16 / 16;  // 16 inputs, in a descriptor's units of 16 bytes
  static_assert(kSteps / kBatch % 2 == 0, "batches alternate between two sets of registers");
  static_assert(kHalfSteps % kBatch == 0 && kLoadSteps % kBatch == 0,
                "a batch lies in one half and one load");

  FragA decoded[2][kBatch][kTerms];
  std::conditional_t<kScalesSums, ScaleGroups<Format, kBatch, Fragments>, NoScaleGroups> groups;
  ptx::pin(sums);

  int chunk = 0;
#pragma unroll 1
  do {
    cursor.wait(0);
    typename Format::Tile packed;
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatch) {
      // Decode this batch, while the one before is multiplied. The compiler drops the part of a load that is
      // not used before the next.
      auto& batch = decoded[first / kBatch % 2];
      if (first % kLoadSteps == 0) packed.load(ptx::shared_pointer(cursor.weight_tile()), threadIdx.x % 32);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        Format::decode(packed, first + i, batch[i]);
        ptx::pin(batch[i][0]);
        if (!kScalesSums) ptx::pin(batch[i][kTerms - 1]);  // there, a second term is a constant
      }
      if (first == kHalfSteps) cursor.wait(1);

      // New scale groups need the registers of the old ones.
      bool starts_groups = false;
      if constexpr (kScalesSums) {
        starts_groups = groups.starts_at(first);
        if (starts_groups) {
          ptx::wgmma_wait<0>();
          groups.add_to(sums);
          ptx::pin(sums);
        }
      }

      // Issue its MMAs.
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatch * kTerms; ++i) {
        const int in_batch = i / kTerms, term = i % kTerms, step = first + in_batch;
        const uint64_t b =
            ptx::swizzled_rows(cursor.activations(step / kHalfSteps) + step % kHalfSteps * kStepAddress);
        if constexpr (kScalesSums) {
          auto& group = groups.unscaled[in_batch / Format::kScaleSteps][term];
          ptx::wgmma<Type>(group, batch[in_batch][term], b, /*add=*/!groups.starts_at(step));
        } else {
          ptx::wgmma<Type>(sums, batch[in_batch][term], b);
        }
      }
      ptx::wgmma_commit();

      // Once the batch before has finished, its registers are free, and perhaps its shared memory.
      if constexpr (kScalesSums) {
        if (starts_groups) groups.load_factors(packed, first);
      }
      if (!starts_groups) ptx::wgmma_wait<1>();
      if (first == kHalfSteps) cursor.release(1);
      if (first == 0 && chunk > 0 && !Options.release_eagerly) cursor.release(0);
    }
    cursor.advance();
    if constexpr (Options.release_eagerly) {
      ptx::wgmma_wait<0>();
      cursor.release(0);
    }
  } while (++chunk < chunks);

  ptx::wgmma_wait<0>();
  if constexpr (kScalesSums) groups.add_to(sums);
  ptx::pin(sums);
}

}  // namespace jax_nvfp4
