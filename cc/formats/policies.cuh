// Every policy that a format uses, in one list, for the kernel that picks among them at run time.
#pragma once

#include "formats/floats.cuh"
#include "formats/fp4.cuh"
#include "formats/integers.cuh"
#include "formats/q2_k.cuh"

namespace jax_nvfp4 {

template <class... All>
struct PolicyList {
  template <class Policy>
  static constexpr int index_of() {
    static_assert((std::is_same_v<Policy, All> || ...), "add this policy to `Policies`");
    int index = 0;
    (void)((std::is_same_v<Policy, All> || (++index, false)) || ...);
    return index;
  }

  // Calls `work.operator()<Policy>()` for the policy with that index.
  template <class Work>
  static __device__ __forceinline__ void with(int index, Work work) {
    (void)((index == index_of<All>() && (work.template operator()<All>(), true)) || ...);
  }

  template <class Codes, class Side>
  using AndIntegers = PolicyList<All..., RoundedIntegers<Codes, Side>, ExactIntegers<Codes, Side>>;
};

using RoundedQ3K = QuarteredIntegers<Linear<3>, Factors<16>>;
using ExactQ3K = ExactIntegers<Linear<3>, Factors<16>>;

// clang-format off
using Policies = PolicyList<Nvfp4<bf16>, Nvfp4<f16>, Mxfp4, Fp8, Fp8Block, Plain<bf16>, Plain<f16>, F16AsBf16,
                            RoundedQ2K, ExactQ2K, RoundedQ3K, ExactQ3K>
    ::AndIntegers<Linear<4>, FactorsMinima>
    ::AndIntegers<Linear<5>, FactorsMinima>
    ::AndIntegers<Linear<6>, Factors<16>>
    ::AndIntegers<Linear<4>, Scales>
    ::AndIntegers<Linear<5>, Scales>
    ::AndIntegers<Linear<8>, Scales>
    ::AndIntegers<Linear<4>, ScalesOffsets>
    ::AndIntegers<Linear<5>, ScalesOffsets>
    ::AndIntegers<Nonlinear, Scales>
    ::AndIntegers<Nonlinear, Factors<32>>;
// clang-format on

}  // namespace jax_nvfp4
