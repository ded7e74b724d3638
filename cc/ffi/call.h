// Decodes a custom call into steps. `jax_nvfp4/_runtime/` writes what this reads.
//
// The call's attributes are `step0`, `step1` and so on, each a dictionary:
//
//   operation   its name
//   buffers     {name: the index among the call's operands, and then its results}
//   options     {name: an int64, a float32, a bool or a string}
//
// A call that may use the resident kernel also has `chain`, of the same form.
#pragma once

#include <functional>
#include <vector>

#include "ffi/step.h"
#include "xla/ffi/api/ffi.h"

namespace jax_nvfp4 {

// The operands, and then the results.
std::vector<xla::ffi::AnyBuffer> buffers_of(xla::ffi::RemainingArgs operands,
                                            xla::ffi::RemainingRets results);

// Adds every step's launches to the queue, and returns the copies that must come before them.
std::vector<Copy> run_steps(const xla::ffi::Dictionary& attributes,
                            const std::vector<xla::ffi::AnyBuffer>& buffers, Queue& queue);

// CUDA's message, and what to do about it.
std::string explain(const CudaError& error);

// Runs a handler's body, and turns what it throws into XLA's error.
xla::ffi::Error guarded(const std::function<void()>& body);

}  // namespace jax_nvfp4
