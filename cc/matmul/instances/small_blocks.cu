#include "matmul/instantiate.cuh"

namespace jax_nvfp4 {

std::vector<Format> small_block_formats() {
  return {
      integer_format<Linear<4>, Steps>("Q4_0"),        integer_format<Linear<5>, Steps>("Q5_0"),
      integer_format<Linear<8>, Steps>("Q8_0"),        integer_format<Linear<4>, StepsOffsets>("Q4_1"),
      integer_format<Linear<5>, StepsOffsets>("Q5_1"),
  };
}

}  // namespace jax_nvfp4
