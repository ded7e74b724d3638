// From a format's policy types to its entry in the table of formats.
#pragma once

#include "experts/kernel.cuh"
#include "experts/slot_kernel.cuh"
#include "formats/policies.cuh"
#include "matmul/hopper/warpgroup_kernel.cuh"
#include "matmul/hopper/wide_kernel.cuh"
#include "matmul/matmul.h"
#include "matmul/portable/multistage_kernel.cuh"
#include "matmul/portable/warp_kernel.cuh"

namespace jax_nvfp4 {

template <class Policy, int TileM, class MaybeHeads>
const void* kernel_with_tile(Kernel kernel) {
  constexpr FormatTraits kTraits = kTraitsOf<Policy>;
  if constexpr (is_built(Kernel::kWarp, TileM, kTraits) && !kHasHeads<MaybeHeads>) {
    if (kernel == Kernel::kWarp) return reinterpret_cast<const void*>(warp::kernel<Policy, TileM>);
  }
  if constexpr (is_built(Kernel::kWarpgroup, TileM, kTraits)) {
    if (kernel == Kernel::kWarpgroup) {
      return reinterpret_cast<const void*>(warpgroup::kernel<Policy, TileM, MaybeHeads>);
    }
  }
  if constexpr (is_built(Kernel::kWide, TileM, kTraits)) {
    if (kernel == Kernel::kWide)
      return reinterpret_cast<const void*>(wide::kernel<Policy, TileM, MaybeHeads>);
  }
  return nullptr;
}

// Walks `kTileMs` at compile time.
template <class Policy, class MaybeHeads, size_t Index = 0>
const void* find_tiling(const Plan& plan) {
  if constexpr (Index == std::size(kTileMs)) {
    return nullptr;
  } else {
    if (plan.tile_m == kTileMs[Index])
      return kernel_with_tile<Policy, kTileMs[Index], MaybeHeads>(plan.kernel);
    return find_tiling<Policy, MaybeHeads, Index + 1>(plan);
  }
}

// Walks `multistage::kTilings` at compile time.
template <class Policy, size_t Index = 0>
const void* find_multistage(const Plan& plan) {
  if constexpr (Index == std::size(multistage::kTilings)) {
    return nullptr;
  } else {
    constexpr multistage::Tiling kTiling = multistage::kTilings[Index];
    if constexpr (multistage::is_built(kTiling, kTraitsOf<Policy>)) {
      if (multistage::tiling_of(plan) == kTiling) {
        return reinterpret_cast<const void*>(
            multistage::kernel<Policy, kTiling.tile_m, kTiling.warp_tiles, kTiling.total_in_registers>);
      }
    }
    return find_multistage<Policy, Index + 1>(plan);
  }
}

template <class Policy>
const void* find_kernel(const Plan& plan, bool heads) {
  if (plan.kernel == Kernel::kMultistage) return heads ? nullptr : find_multistage<Policy>(plan);
  if constexpr (Policy::kFusesHeads) {
    if (heads) return find_tiling<Policy, Heads>(plan);
  }
  return heads ? nullptr : find_tiling<Policy, NoHeads>(plan);
}

template <class Policy>
const void* find_expert_kernel(experts::Size size) {
  using enum experts::Size;
  return reinterpret_cast<const void*>(size == kSmall ? experts::kernel<Policy, kSmall>
                                                      : experts::kernel<Policy, kLarge>);
}

// Runs every lane's decoder, and puts each value where the MMA would take it to be.
template <class Policy>
void decode_on_host(const void* tile, float* values) {
  constexpr int kTerms = Policy::kWeightTerms;
  for (int lane = 0; lane < 32; ++lane) {
    typename Policy::Tile packed;
    packed.load(tile, lane);
    for (int step = 0; step < kSteps; ++step) {
      FragA a[kTerms];
      Policy::decode(packed, step, a);
      float2 factors[kTerms];
      std::fill_n(factors, kTerms, float2{1, 1});
      if constexpr (Policy::kScaleSteps > 0) Policy::factors(packed, step, factors);

      for (int i = 0; i < 8; ++i) {
        const int word = i / 2, half = i % 2, second_output = word % 2;
        double sum = 0;
        for (int term = 0; term < kTerms; ++term) {
          const float factor = second_output ? factors[term].y : factors[term].x;
          sum += double{to_float<typename Policy::Type>(a[term][word], half)} * factor;
        }
        const int output = lane / 4 * 2 + second_output;
        const int input = 16 * step + word / 2 * 8 + lane % 4 * 2 + half;
        values[output * kChunkK + input] = sum * Policy::kRescale;
      }
    }
  }
}

template <class Policy>
Variant variant_of(int activation_terms) {
  return {.traits = kTraitsOf<Policy>,
          .policy = Policies::index_of<Policy>(),
          .rescale = Policy::kRescale,
          .activation_terms = activation_terms,
          .fuses_heads = Policy::kFusesHeads,
          .kernel = find_kernel<Policy>,
          .expert_kernel = find_expert_kernel<Policy>,
          .slot_kernel = reinterpret_cast<const void*>(experts::slot_kernel<Policy>),
          .decode = decode_on_host<Policy>};
}

// The policies for each type of activations. Float32 ones become two bfloat16 terms, and so do float16 ones
// where the weights need bfloat16's range.
template <class ForBf16, class ForF16 = ForBf16, class ForF32 = ForBf16>
Format format_of(std::string_view name) {
  const int f16_terms = std::is_same_v<typename ForF16::Type, f16> ? 1 : 2;
  return {.name = name,
          .variants = {variant_of<ForBf16>(1), variant_of<ForF16>(f16_terms), variant_of<ForF32>(2)}};
}

template <class Codes, class Side>
Format integer_format(std::string_view name) {
  using Rounded = RoundedIntegers<Codes, Side>;
  return format_of<Rounded, Rounded, ExactIntegers<Codes, Side>>(name);
}

}  // namespace jax_nvfp4
