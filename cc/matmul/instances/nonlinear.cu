#include "matmul/instantiate.cuh"

namespace jax_nvfp4 {

std::vector<Format> nonlinear_formats() {
  return {
      integer_format<Nonlinear, Steps>("IQ4_NL"),
      integer_format<Nonlinear, Factors<32>>("IQ4_XS"),
  };
}

}  // namespace jax_nvfp4
