// The XLA FFI handler, which every operation's custom call goes to.
#pragma once

#include <string>

#include "queue.h"
#include "xla/ffi/api/ffi.h"

namespace jax_nvfp4 {

// CUDA's message, and what to do about it.
std::string explain(const CudaError& error);

}  // namespace jax_nvfp4

XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxNvfp4Handler);
