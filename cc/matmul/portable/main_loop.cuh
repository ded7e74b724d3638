// The main loop's body in all `mma.sync` kernels: a warp's products over one chunk.
#pragma once

#include "matmul/epilogue.cuh"
#include "matmul/plan.h"

namespace jax_nvfp4 {

constexpr int kMostPendingCopies = 3;

// Until at most `pending` of the thread's groups of copies are in flight. The instruction takes only a
// constant, so this waits for fewer and fewer, and leaves by one branch.
template <int Pending = kMostPendingCopies>
__device__ __forceinline__ void wait_for_copies(int pending) {
  ptx::cp_async_wait<Pending>();
  if constexpr (Pending > 0) {
    if (pending < Pending) wait_for_copies<Pending - 1>(pending);
  }
}

// MMA steps per read of a warp's packed weights from shared memory: fewer than all, where those would take
// too many registers.
constexpr int steps_per_read(FormatTraits format, int tiles) {
  constexpr int kMostCodeWords = 32;
  if (format.is_unquantized() && tiles > 1) return 2;
  return tiles * 2 * format.code_bits < kMostCodeWords || tiles == 1 ? kSteps : kSteps / 2;
}

// Adds a chunk's products to `sums`. `load(step)` must leave that step's weights in `packed`. `lane_row(f)`
// is the shared address of the row at which the lane points `ldmatrix` for fragment f. `meanwhile(step)` runs
// before each step's MMAs, which is how a kernel spreads its copies among them.
template <class Format, int Tiles, int Fragments, class Load, class LaneRow, class Meanwhile>
__device__ __forceinline__ void multiply_steps(FragC (&sums)[Tiles][Fragments],
                                               const typename Format::Tile (&packed)[Tiles], Load load,
                                               LaneRow lane_row, Meanwhile meanwhile) {
  constexpr int kTerms = Format::kWeightTerms, kScaleSteps = Format::kScaleSteps;
  uint32_t b[Fragments][4];                       // two steps' worth
  FragC unscaled[Tiles][kTerms][Fragments] = {};  // for a format that scales sums
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    load(step);
#pragma unroll
    for (int f = 0; f < Fragments && step % 2 == 0; ++f) ptx::ldmatrix(b[f], lane_row(f) + 32 * step);
    meanwhile(step);

#pragma unroll
    for (int t = 0; t < Tiles; ++t) {
      FragA a[kTerms];
      Format::decode(packed[t], step, a);
#pragma unroll
      for (int i = 0; i < kTerms * Fragments; ++i) {
        const int term = i / Fragments, f = i % Fragments;
        FragC& c = kScaleSteps > 0 ? unscaled[t][term][f] : sums[t][f];
        ptx::mma<typename Format::Type>(c, a[term], b[f][step % 2 * 2], b[f][step % 2 * 2 + 1]);
      }

      if constexpr (kScaleSteps > 0) {
        const bool ends_scale_group = (step + 1) % kScaleSteps == 0;
        if (!ends_scale_group) continue;
        float2 factors[kTerms];
        Format::factors(packed[t], step, factors);
#pragma unroll
        for (int i = 0; i < kTerms * Fragments; ++i) {
          const int term = i / Fragments, f = i % Fragments;
          add_scaled(sums[t][f], unscaled[t][term][f], factors[term]);
          unscaled[t][term][f] = {};
        }
      }
    }
  }
}

// The same, where `weights` is the shared address of the warp's tiles.
template <class Format, int Tiles, int Fragments, class LaneRow, class Meanwhile>
__device__ __forceinline__ void multiply_chunk(FragC (&sums)[Tiles][Fragments], uint32_t weights,
                                               LaneRow lane_row, Meanwhile meanwhile) {
  constexpr int kReadSteps = steps_per_read(kTraitsOf<Format>, Tiles);
  typename Format::Tile packed[Tiles];
  const auto load = [&](int step) {
  // The compiler drops the part of a read that is not used before the next.
#pragma unroll
    for (int t = 0; t < Tiles && step % kReadSteps == 0; ++t) {
      packed[t].load(ptx::shared_pointer(weights + t * Format::Tile::kBytes), threadIdx.x);
    }
  };
  multiply_steps<Format>(sums, packed, load, lane_row, meanwhile);
}

}  // namespace jax_nvfp4
