// From a format's policy types to its entry in the table of formats.
#pragma once

#include "formats/integers.cuh"
#include "matmul/matmul.h"
#include "matmul/warp_kernel.cuh"
#include "matmul/warpgroup_kernel.cuh"

namespace jax_nvfp4 {

template <class Policy, Kernel Kind, int Width, int Tiles>
const void* kernel_if(const Plan& plan) {
  if constexpr (is_built(Kind, Width, Tiles, Policy::Tile::kBytes, Policy::kTerms)) {
    if (plan.kernel != Kind || plan.width != Width || plan.tiles != Tiles) return nullptr;
    if constexpr (Kind == Kernel::kWarp) {
      return reinterpret_cast<const void*>(warp_kernel<Policy, Width, Tiles>);
    } else {
      return reinterpret_cast<const void*>(warpgroup_kernel<Policy, Width, Tiles>);
    }
  }
  return nullptr;
}

template <class Policy, int... Widths>
const void* find_kernel(const Plan& plan) {
  for (const void* kernel : {kernel_if<Policy, Kernel::kWarp, Widths, 1>(plan)...,
                             kernel_if<Policy, Kernel::kWarp, Widths, 2>(plan)...,
                             kernel_if<Policy, Kernel::kWarpgroup, Widths, 1>(plan)...,
                             kernel_if<Policy, Kernel::kWarpgroup, Widths, 2>(plan)...}) {
    if (kernel) return kernel;
  }
  return nullptr;
}

// Runs every lane's decoder, and puts each value where the MMA would take it to be.
template <class Policy>
void decode_on_host(const void* tile, float* values) {
  for (int lane = 0; lane < 32; ++lane) {
    typename Policy::Tile packed;
    packed.load(tile, lane);
    for (int step = 0; step < kSteps; ++step) {
      uint32_t a[Policy::kTerms][4];
      Policy::decode(packed, step, a);
      for (int i = 0; i < 8; ++i) {
        const int reg = i / 2, half = i % 2;
        double sum = 0;
        for (const auto& term : a) sum += to_float<typename Policy::Type>(term[reg], half);
        values[(lane / 4 * 2 + reg % 2) * kChunkK + 16 * step + reg / 2 * 8 + lane % 4 * 2 + half] =
            sum * Policy::kLift;
      }
    }
  }
}

template <class Policy>
Variant variant_of(int activation_terms) {
  return {Policy::Tile::kBytes, Policy::kTerms, activation_terms, find_kernel<Policy, 8, 16, 32, 64>,
          decode_on_host<Policy>};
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
  using Rounded = Integers<Codes, Side, false>;
  return format_of<Rounded, Rounded, Integers<Codes, Side, true>>(name);
}

}  // namespace jax_nvfp4
