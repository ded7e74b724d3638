// Products of few rows with a bfloat16 weight of very few inputs, such as the second of a LoRA adapter.
//
// Such a weight is mostly the zeros that pad it to a chunk, and there is no pipeline to fill. So this kernel
// reads only the MMA steps that have inputs. It is small enough for the next kernel to start beside it.
#pragma once

#include "matmul/matmul.h"

namespace jax_nvfp4 {

bool is_low_rank(const Product& product);

// Its bits are those of the other kernels.
void multiply_low_rank(Queue& queue, const Product& product);

}  // namespace jax_nvfp4
