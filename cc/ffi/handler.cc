#include "ffi/handler.h"

#include <cstdio>
#include <cstdlib>

#include "ffi/call.h"
#include "resident/program.h"

namespace jax_nvfp4 {
namespace {

namespace ffi = xla::ffi;

// One line on stderr for a call, if the environment asks for that.
void log_launches(const Queue& queue) {
  static const char* const setting = std::getenv("JAX_NVFP4_LOG_LAUNCHES");
  if (!setting || setting == std::string_view("") || setting == std::string_view("0")) return;
  std::string line = "jax_nvfp4 launches:";
  for (const Launch& launch : queue.launches()) {
    line += " " + launch.name;
    const auto* program = launch.argument<resident::Program>();
    for (int i = 0; program && i < program->header.stages; ++i) {
      line += i ? " " : "(";
      line += resident::kKindNames[static_cast<int>(program->stages[i].kind)];
    }
    if (program) line += ")";
  }
  std::fprintf(stderr, "%s\n", line.c_str());
}

// Nothing is launched until every step has been checked.
ffi::Error handle(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return guarded([&] {
    Queue queue(current_gpu());
    for (const Copy& copy : run_steps(attributes, buffers_of(operands, results), queue)) {
      check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDeviceToDevice, stream));
    }
    log_launches(queue);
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
