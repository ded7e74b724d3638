// The Python module: the handler's capsule, what was built, and the host's view of the kernels for the
// tests.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>

#include <stdexcept>
#include <string>

#include "attention/attention.h"
#include "gemv/e2m1.cuh"
#include "handler.h"
#include "matmul/matmul.h"

namespace jax_nvfp4 {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

constexpr int kInterface = 1;  // `_INTERFACE` in jax_nvfp4/_extension.py

const Variant& variant_named(std::string_view format_name, std::string_view dtype) {
  const Format& format = find_format(format_name);
  if (dtype == "bfloat16") return format[Dtype::kBf16];
  if (dtype == "float16") return format[Dtype::kF16];
  if (dtype == "float32") return format[Dtype::kF32];
  throw std::invalid_argument("no kernel for activations of " + std::string(dtype));
}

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
  return result;
}

nb::object describe_plan(std::string_view format, std::string_view dtype, int rows, int n, int k, int sms,
                         int shared_limit, bool wgmma, bool norm, int head_dim, bool boxed) {
  if (rows < 1 || n < 1 || k < 1 || sms < 1)
    throw std::invalid_argument("rows, n, k and sms must be positive");
  const Variant& variant = variant_named(format, dtype);
  const Problem problem = problem_of(variant, rows, n, k, norm, head_dim, boxed);
  const Gpu gpu = {sms, shared_limit, wgmma, wgmma};
  const auto chosen = choose_plan(problem, gpu, choose_segments(n, k, variant.tile_bytes));
  if (!chosen || (head_dim && !variant.finishes_heads)) return nb::none();
  const Plan& plan = *chosen;
  nb::dict result;
  result["kernel"] = kKernelNames[static_cast<int>(plan.kernel)];
  result["normalizes"] = source_of(problem, plan) == Source::kNormalized;
  result["segments"] = plan.segments;
  result["width"] = plan.width;
  result["sharers"] = plan.sharers;
  result["splitters"] = plan.splitters();
  result["halved"] = plan.kernel == Kernel::kWide && halved_tiles(problem, plan, gpu);
  result["parts"] = plan.parts;
  result["teams"] = plan.teams;
  result["groups"] = plan.groups;
  result["stages"] = plan.stages;
  result["threads"] = threads(problem, plan);
  result["shared_bytes"] = shared_bytes(problem, plan);
  result["built"] = variant.kernel(plan, head_dim) != nullptr;
  return result;
}

// Decodes `tiles`, [count, words], into `values`, [count, 16, 128].
void decode_tiles(std::string_view format, std::string_view dtype,
                  nb::ndarray<const uint32_t, nb::ndim<2>, nb::c_contig, nb::device::cpu> tiles,
                  nb::ndarray<float, nb::shape<-1, kTileN, kChunkK>, nb::c_contig, nb::device::cpu> values) {
  const Variant& variant = variant_named(format, dtype);
  if (4 * tiles.shape(1) != size_t(variant.tile_bytes) || tiles.shape(0) != values.shape(0)) {
    throw std::invalid_argument("the tiles do not fit the format or the values");
  }
  for (size_t i = 0; i < tiles.shape(0); ++i) variant.decode(&tiles(i, 0), &values(i, 0, 0));
}

}  // namespace

NB_MODULE(_native, m) {
  m.attr("INTERFACE") = kInterface;
  m.attr("ARCHITECTURES") = JAX_NVFP4_ARCHITECTURES;
  m.attr("JAXLIB_VERSION") = JAX_NVFP4_JAXLIB_VERSION;
  m.attr("CUDA_VERSION") = CUDART_VERSION;
  m.attr("PROJECTED_ROWS") = kProjectedRows;
  m.def("handler", [] { return nb::capsule(reinterpret_cast<void*>(JaxNvfp4Handler)); });
  m.def("span_tokens", span_tokens);
  m.def("partial_floats", partial_floats);
  m.def("activation_terms", [](std::string_view format, std::string_view dtype) {
    return variant_named(format, dtype).activation_terms;
  });
  m.def("gpu", describe_gpu);
  m.def("plan", describe_plan, "format"_a, "dtype"_a, "rows"_a, "n"_a, "k"_a, "sms"_a, "shared_bytes"_a,
        "wgmma"_a, "norm"_a = false, "head_dim"_a = 0, "boxed"_a = true);
  m.def("e2m1_dot",
        [](uint64_t a, uint64_t b) { return VectorBlock(bit_cast<uint2>(b)).dot(bit_cast<uint2>(a)) / 4; });
  m.def("decode_tiles", decode_tiles, "format"_a, "dtype"_a, "tiles"_a, "values"_a.noconvert());
}

}  // namespace jax_nvfp4
