// From a format's policy types to its entry in the table of formats.
#pragma once

#include "formats/integers.cuh"
#include "matmul/matmul.h"
#include "matmul/warp_kernel.cuh"
#include "matmul/warpgroup_kernel.cuh"
#include "matmul/wide_kernel.cuh"

namespace jax_nvfp4 {

template <class Policy, bool Fused, size_t Index = 0>
const void* find_tiling(const Plan& plan) {
  if constexpr (Index < std::size(kWidths)) {
    constexpr int kWidth = kWidths[Index];
    constexpr bool kGrouped = Policy::kScaleSteps > 0, kHeavy = Policy::kWeightTerms > 1;
    if (plan.width != kWidth) return find_tiling<Policy, Fused, Index + 1>(plan);
    if constexpr (!Fused && is_built(Kernel::kWarp, kWidth, Policy::Tile::kBytes, kGrouped, kHeavy)) {
      if (plan.kernel == Kernel::kWarp) return reinterpret_cast<const void*>(warp_kernel<Policy, kWidth>);
    }
    if constexpr (is_built(Kernel::kWarpgroup, kWidth, Policy::Tile::kBytes, kGrouped, kHeavy)) {
      if (plan.kernel == Kernel::kWarpgroup)
        return reinterpret_cast<const void*>(warpgroup_kernel<Policy, kWidth, Fused>);
    }
    if constexpr (is_built(Kernel::kWide, kWidth, Policy::Tile::kBytes, kGrouped, kHeavy)) {
      if (plan.kernel == Kernel::kWide)
        return reinterpret_cast<const void*>(wide_kernel<Policy, kWidth, Fused>);
    }
  }
  return nullptr;
}

template <class Policy>
const void* find_kernel(const Plan& plan, bool heads) {
  if (!heads) return find_tiling<Policy, false>(plan);
  return Policy::kFusesHeads ? find_tiling<Policy, Policy::kFusesHeads>(plan) : nullptr;
}

// Runs every lane's decoder, and puts each value where the MMA would take it to be.
template <class Policy>
void decode_on_host(const void* tile, float* values) {
  for (int lane = 0; lane < 32; ++lane) {
    typename Policy::Tile packed;
    packed.load(tile, lane);
    for (int step = 0; step < kSteps; ++step) {
      uint32_t a[Policy::kWeightTerms][4];
      Policy::decode(packed, step, a);
      float2 factors[Policy::kWeightTerms];
      std::fill_n(factors, Policy::kWeightTerms, float2{1, 1});
      if constexpr (Policy::kScaleSteps > 0) Policy::factors(packed, step, factors);
      for (int i = 0; i < 8; ++i) {
        const int reg = i / 2, half = i % 2;
        double sum = 0;
        for (int term = 0; term < Policy::kWeightTerms; ++term) {
          sum += double{to_float<typename Policy::Type>(a[term][reg], half)} *
                 (reg % 2 ? factors[term].y : factors[term].x);
        }
        values[(lane / 4 * 2 + reg % 2) * kChunkK + 16 * step + reg / 2 * 8 + lane % 4 * 2 + half] =
            sum * Policy::kRescale;
      }
    }
  }
}

template <class Policy>
Variant variant_of(int activation_terms) {
  return {Policy::Tile::kBytes, Policy::kScaleSteps > 0, Policy::kWeightTerms > 1, activation_terms,
          Policy::kFusesHeads,  find_kernel<Policy>,     decode_on_host<Policy>};
}

// The policies for each type of activations. Float32 ones become two bfloat16 terms, and so do float16 ones
// where the weights need bfloat16's range.
template <class ForBf16, class ForF16 = ForBf16, class ForF32 = ForBf16>
Format format_of(std::string_view name) {
  const int f16_terms = std::is_same_v<typename ForF16::Type, f16> ? 1 : 2;
  return {name, {variant_of<ForBf16>(1), variant_of<ForF16>(f16_terms), variant_of<ForF32>(2)}};
}

template <class Codes, class Side>
Format integer_format(std::string_view name) {
  using Rounded = RoundedIntegers<Codes, Side>;
  return format_of<Rounded, Rounded, ExactIntegers<Codes, Side>>(name);
}

}  // namespace jax_nvfp4
