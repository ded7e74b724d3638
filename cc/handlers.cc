// From FFI buffers to checked parameters. Python owns the shape contract; this checks what memory safety
// needs.
#include "handlers.h"

#include <optional>
#include <string>

#include "matmul/matmul.h"

namespace jax_nvfp4 {
namespace {

namespace ffi = xla::ffi;

std::optional<Dtype> dtype_of(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::DataType::BF16:
      return Dtype::kBf16;
    case ffi::DataType::F16:
      return Dtype::kF16;
    case ffi::DataType::F32:
      return Dtype::kF32;
    default:
      return std::nullopt;
  }
}

bool aligned(const void* pointer, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

ffi::Error invalid(const std::string& what) {
  return ffi::Error::InvalidArgument("jax_nvfp4 matmul: " + what);
}

ffi::Error handle_matmul(cudaStream_t stream, ffi::AnyBuffer x, ffi::BufferR3<ffi::U32> packed,
                         ffi::Buffer<ffi::F32> scale, ffi::RemainingArgs optional_bias,
                         ffi::Result<ffi::AnyBuffer> out, ffi::ResultBufferR2<ffi::BF16> scratch,
                         std::string_view format_name) {
  const Format* format = find_format(format_name);
  if (!format) return invalid("this build has no format '" + std::string(format_name) + "'");
  const auto x_dtype = dtype_of(x), out_dtype = dtype_of(*out);
  if (!x_dtype || !out_dtype || x.dimensions().size() != 2 || out->dimensions().size() != 2) {
    return invalid("x and the result must be matrices of bfloat16, float16 or float32");
  }
  const Variant& variant = (*format)[*x_dtype];
  const int64_t rows = x.dimensions()[0], k = x.dimensions()[1], n = out->dimensions()[1];
  if (n < 1 || k < 8 || k % 8 || out->dimensions()[0] != rows) return invalid("x and the result do not fit");
  if (n > kLargestSide || k > kLargestSide || n * k > kLargestWeight) {
    return invalid("the weight is too large: N and K may be up to 2^29, and their product up to 2^38");
  }
  if (packed.size_bytes() !=
          size_t(ceil_div(n, kBlockN) * ceil_div(k, kChunkK)) * kTilesPerBlock * variant.tile_bytes ||
      (scale.element_count() != 1 && scale.element_count() != size_t(n))) {
    return invalid("the weight's leaves do not fit its shape");
  }
  if (variant.activation_terms > 1 &&
      scratch->element_count() != variant.activation_terms * x.element_count()) {
    return invalid("the scratch does not fit x");
  }

  Params p = {};
  p.x = x.untyped_data();
  p.weights = static_cast<const uint8_t*>(packed.untyped_data());
  p.scale = scale.typed_data();
  p.scale_per_output = scale.element_count() > 1;
  p.out = out->untyped_data();
  p.out_dtype = *out_dtype;
  p.n = n, p.k = k;
  if (optional_bias.size() > 0) {
    const auto bias = optional_bias.get<ffi::AnyBuffer>(0);
    if (bias.has_error() || !dtype_of(*bias) || bias->element_count() != size_t(n)) {
      return invalid("the bias must be one float per output");
    }
    p.bias = bias->untyped_data();
    p.bias_dtype = *dtype_of(*bias);
  }
  // XLA aligns its buffers, but a slice that it fused into this call points inside one.
  if (!aligned(p.x, 16) || !aligned(p.weights, 16) || !aligned(scratch->untyped_data(), 16) ||
      !aligned(p.out, n % 2 ? 2 : 4)) {
    return invalid("a buffer is misaligned; pass the slice through jax.lax.optimization_barrier to copy it");
  }

  const cudaError_t error = matmul(*format, *x_dtype, rows, p, scratch->untyped_data(), stream);
  return error == cudaSuccess ? ffi::Error::Success()
                              : ffi::Error::Internal("jax_nvfp4 matmul: " + explain(error));
}

}  // namespace

std::string explain(cudaError_t error) {
  std::string text = cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    text += ". The extension was built for " JAX_NVFP4_ARCHITECTURES
            "; reinstall jax_nvfp4 on this machine, or with this GPU in JAX_NVFP4_ARCHITECTURES";
  } else if (error == cudaErrorInsufficientDriver) {
    text += ". Install a newer NVIDIA driver, or reinstall jax_nvfp4 with an nvcc that this one supports";
  }
  return text;
}

}  // namespace jax_nvfp4

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxNvfp4Matmul, jax_nvfp4::handle_matmul,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::BufferR3<xla::ffi::U32>>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::BufferR2<xla::ffi::BF16>>()
                                  .Attr<std::string_view>("format"),
                              {xla::ffi::Traits::kCmdBufferCompatible});
