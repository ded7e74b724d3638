#include "matmul/instantiate.cuh"

namespace jax_nvfp4 {

std::vector<Format> k_quant_formats() {
  return {
      integer_format<Linear<4>, FactorsMinima>("Q4_K"),
      integer_format<Linear<5>, FactorsMinima>("Q5_K"),
      integer_format<Linear<6>, Factors<16>>("Q6_K"),
  };
}

}  // namespace jax_nvfp4
