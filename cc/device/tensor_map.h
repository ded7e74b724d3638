// The descriptors through which TMA, Hopper's tensor memory accelerator, copies boxes of a matrix.
#pragma once

#include <cuda.h>

namespace jax_nvfp4 {

// A row-major matrix of 16-bit elements, and the box that one copy moves.
struct BoxedMatrix {
  const void* data;
  int rows, length;
  int box_rows;
  int box_length;  // 64 or 32 elements. In shared memory a box is swizzled over that length.
};

using TensorMapEncoder = CUtensorMap (*)(const BoxedMatrix&);

CUtensorMap encode_tensor_map(const BoxedMatrix& matrix);

}  // namespace jax_nvfp4
