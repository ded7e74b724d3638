#include "matmul/instantiate.cuh"

namespace jax_nvfp4 {

std::vector<Format> float_formats() {
  constexpr Variant kFloat32 = {.traits = {.code_bits = 32}, .activation_terms = 1};  // see `float32.h`
  return {
      format_of<Fp8>("fp8"),
      format_of<Fp8Block>("fp8_block"),
      format_of<Plain<bf16>>("bf16"),
      format_of<F16AsBf16, Plain<f16>>("f16"),
      {.name = "f32", .variants = {kFloat32, kFloat32, kFloat32}},
  };
}

}  // namespace jax_nvfp4
