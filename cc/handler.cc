#include "handler.h"

#include "steps/step.h"

namespace jax_nvfp4 {
namespace {

namespace ffi = xla::ffi;

Buffer buffer_of(const ffi::AnyBuffer& buffer) {
  using Type = ffi::DataType;
  constexpr Type kTypes[] = {Type::BF16, Type::F16, Type::F32, Type::F8E4M3FN,
                             Type::U8,   Type::U32, Type::S32, Type::S64};
  static_assert(std::size(kTypes) == Buffer::kOther, "in the order of Buffer::Type");
  const auto type = std::find(std::begin(kTypes), std::end(kTypes), buffer.element_type()) - kTypes;
  return {buffer.untyped_data(), int64_t(buffer.element_count()), static_cast<Buffer::Type>(type)};
}

ffi::Error handle(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view program) {
  try {
    std::vector<Buffer> buffers;
    for (size_t i = 0; i < operands.size(); ++i)
      buffers.push_back(buffer_of(*operands.get<ffi::AnyBuffer>(i)));
    for (size_t i = 0; i < results.size(); ++i)
      buffers.push_back(buffer_of(**results.get<ffi::AnyBuffer>(i)));
    Queue queue(stream, current_gpu());
    run_program(program, buffers, queue);
    queue.submit();
    return ffi::Error::Success();
  } catch (const CudaError& error) {
    return ffi::Error::Internal("jax_nvfp4: " + explain(error));
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("jax_nvfp4: ") + error.what());
  }
}

}  // namespace

std::string explain(const CudaError& error) {
  std::string text = error.what();
  if (error.code == cudaErrorNoKernelImageForDevice || error.code == cudaErrorInvalidDeviceFunction) {
    text += ". The extension was built for " JAX_NVFP4_ARCHITECTURES
            "; reinstall jax_nvfp4 on this machine, or with this GPU in JAX_NVFP4_ARCHITECTURES";
  } else if (error.code == cudaErrorInsufficientDriver) {
    text += ". Install a newer NVIDIA driver, or reinstall jax_nvfp4 with an nvcc that this one supports";
  }
  return text;
}

}  // namespace jax_nvfp4

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxNvfp4Handler, jax_nvfp4::handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<cudaStream_t>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("program"),
                              {xla::ffi::Traits::kCmdBufferCompatible});
