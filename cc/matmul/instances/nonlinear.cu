#include "matmul/instantiate.cuh"

namespace jax_nvfp4 {

std::vector<Format> nonlinear_formats() {
  return {
      integer_format<Nonlinear, Scales>("IQ4_NL"),
      integer_format<Nonlinear, Factors<32>>("IQ4_XS"),
      format_of<RoundedQ2K, RoundedQ2K, ExactQ2K>("Q2_K"),
      format_of<RoundedQ3K, RoundedQ3K, ExactQ3K>("Q3_K"),
  };
}

}  // namespace jax_nvfp4
