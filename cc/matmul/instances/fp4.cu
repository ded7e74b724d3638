#include "matmul/instantiate.cuh"

namespace jax_nvfp4 {

std::vector<Format> fp4_formats() {
  return {
      format_of<Nvfp4<bf16>, Nvfp4<f16>>("nvfp4"),
      format_of<Mxfp4>("MXFP4"),
  };
}

}  // namespace jax_nvfp4
