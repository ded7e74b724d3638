#include "matmul/instantiate.cuh"

namespace jax_nvfp4 {

std::vector<Format> small_block_formats() {
  return {
      integer_format<Linear<4>, Scales>("Q4_0"),        integer_format<Linear<5>, Scales>("Q5_0"),
      integer_format<Linear<8>, Scales>("Q8_0"),        integer_format<Linear<4>, ScalesOffsets>("Q4_1"),
      integer_format<Linear<5>, ScalesOffsets>("Q5_1"),
  };
}

}  // namespace jax_nvfp4
