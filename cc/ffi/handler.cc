#include "ffi/handler.h"

#include "ffi/call.h"

namespace jax_nvfp4 {
namespace {

namespace ffi = xla::ffi;

// Nothing is launched until every step has been checked.
ffi::Error handle(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return guarded([&] {
    Queue queue(current_gpu());
    run_steps(attributes, buffers_of(operands, results), queue);
    queue.submit(stream);
  });
}

}  // namespace
}  // namespace jax_nvfp4

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxNvfp4Handler, jax_nvfp4::handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<cudaStream_t>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs(),
                              {xla::ffi::Traits::kCmdBufferCompatible});
