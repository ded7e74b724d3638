#include "softmax/softmax.h"

#include "steps/step.h"

namespace jax_nvfp4 {

void run_logsumexp(const Step& step, Queue& queue) {
  const int length = step.integer("length", 1, 1 << 30);
  const int64_t rows = step.rows("x", length, INT32_MAX);
  logsumexp(queue, static_cast<float*>(step.data("x", {Buffer::kF32}, rows * length, 4)),
            static_cast<float*>(step.data("out", {Buffer::kF32}, rows, 4)), rows, length);
}

}  // namespace jax_nvfp4
