// What the parts of the Python module share.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

#include "matmul/matmul.h"

namespace jax_nvfp4 {

// `dtype` is NumPy's name for the activations' type.
const Variant& variant_named(std::string_view format, std::string_view dtype);

// The host's view of the kernels, for the tests and the benchmark.
void add_inspection(nanobind::module_& module);

}  // namespace jax_nvfp4
