#include "formats/floats.cuh"
#include "matmul/instantiate.cuh"

namespace jax_nvfp4 {

std::vector<Format> float_formats() {
  return {
      format_of<Fp8>("fp8"),
      format_of<Fp8Block>("fp8_block"),
      format_of<Plain<bf16>>("bf16"),
      format_of<F16AsBf16, Plain<f16>>("f16"),
  };
}

}  // namespace jax_nvfp4
