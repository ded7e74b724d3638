// Products with a float32 weight, such as a GGUF file's routers. Tensor cores would round it, so this kernel
// multiplies in plain float32. The weight is not tiled: it is [n, `Weight::row_length`].
#pragma once

#include "device/queue.h"
#include "matmul/params.h"

namespace jax_nvfp4 {

// With `routing.ids` the rows are slots, and each has its own weight of a stack.
void multiply_float32(Queue& queue, int rows, MatmulParams p, const Routing& routing = {});

}  // namespace jax_nvfp4
