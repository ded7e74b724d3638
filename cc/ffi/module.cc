// The Python module: the handler's capsule, what was built, and the sizes of scratch.
#include "ffi/module.h"

#include <nanobind/stl/string_view.h>

#include "attention/attention.h"
#include "ffi/call.h"
#include "ffi/handler.h"
#include "resident/program.h"

namespace jax_nvfp4 {

extern const char kSourceDigest[];  // in a file that the build writes

const Variant& variant_named(std::string_view format_name, std::string_view dtype) {
  const Format& format = find_format(format_name);
  if (dtype == "bfloat16") return format.variant_for(Dtype::kBf16);
  if (dtype == "float16") return format.variant_for(Dtype::kF16);
  if (dtype == "float32") return format.variant_for(Dtype::kF32);
  throw std::invalid_argument("no kernel for activations of " + std::string(dtype));
}

namespace {

namespace nb = nanobind;

nb::dict describe_gpu() {
  Gpu gpu;
  try {
    gpu = current_gpu();
  } catch (const CudaError& error) {
    throw std::runtime_error(explain(error));
  }
  nb::dict result;
  result["sms"] = gpu.sms;
  result["shared_bytes"] = gpu.shared_bytes;
  result["wgmma"] = gpu.wgmma;
  result["dependent_launch"] = gpu.dependent_launch;
  result["max_cluster"] = gpu.max_cluster;
  return result;
}

}  // namespace

NB_MODULE(_native, m) {
  m.attr("SOURCE_DIGEST") = nb::str(kSourceDigest);
  m.attr("ARCHITECTURES") = JAX_NVFP4_ARCHITECTURES;
  m.attr("JAXLIB_VERSION") = JAX_NVFP4_JAXLIB_VERSION;
  m.attr("CUDA_VERSION") = CUDART_VERSION;
  m.def("handler", [] { return nb::capsule(reinterpret_cast<void*>(JaxNvfp4Handler)); });
  m.def("gpu", describe_gpu);

  m.attr("PROJECTED_ROWS") = kProjectedRows;
  m.attr("SIGNAL_WORDS") = sizeof(resident::Signals) / sizeof(uint32_t);
  m.def("most_spans", most_spans);
  m.def("partial_floats", partial_floats);
  m.def("activation_terms", [](std::string_view format, std::string_view dtype) {
    return variant_named(format, dtype).activation_terms;
  });
  add_inspection(m);
}

}  // namespace jax_nvfp4
