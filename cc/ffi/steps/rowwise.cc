#include "ffi/step.h"
#include "rowwise/logsumexp.h"

namespace jax_nvfp4 {

void run_logsumexp(Step& step, Queue& queue) {
  const int length = step.integer("length", 1, 1 << 30);
  const int64_t rows = step.rows("x", length, INT32_MAX);
  logsumexp(queue, rows,
            {.x = step.array<float>("x", {.count = rows * length, .types = {Buffer::kF32}}),
             .out = step.array<float>("out", {.count = rows, .types = {Buffer::kF32}}),
             .length = length});
}

}  // namespace jax_nvfp4
