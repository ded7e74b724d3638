// The XLA FFI handlers.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "xla/ffi/api/ffi.h"

namespace jax_nvfp4 {

// CUDA's message, and what to do about it.
std::string explain(cudaError_t error);

}  // namespace jax_nvfp4

XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxNvfp4Matmul);
