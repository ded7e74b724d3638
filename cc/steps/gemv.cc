#include "gemv/gemv.h"

#include <algorithm>

#include "geometry.h"
#include "steps/step.h"

namespace jax_nvfp4 {

void run_nvfp4_gemv(const Step& step, Queue& queue) {
  GemvParams p = {};
  p.m = step.integer("m", 0, 1 << 30), p.blocks = step.integer("blocks", 1, 1 << 24);
  p.swizzled = step.integer("swizzled", 0, 1);
  const int64_t padded_m = ceil_div(p.m, 128) * 128,
                columns = p.swizzled ? ceil_div(p.blocks, 4) * 4 : p.blocks;
  const int64_t batches = p.batches = step.rows("b", 8 * p.blocks, INT32_MAX / (padded_m / 4 + 1));
  const auto bytes = [&](std::string_view name, int64_t count, int alignment) {
    return static_cast<const uint8_t*>(
        step.data(name, {Buffer::kU8, Buffer::kE4M3}, batches * count, alignment));
  };
  p.a = bytes("a", int64_t{p.m} * 8 * p.blocks, 8), p.b = bytes("b", 8 * p.blocks, 8);
  p.a_scales = bytes("a_scales", (p.swizzled ? padded_m : p.m) * columns, 1);
  p.b_scales = bytes("b_scales", (p.swizzled ? 128 : 1) * columns, 1);
  if (batches == 0) return;
  p.scale_batches = batches / std::clamp<int64_t>(step.buffer("scale").count, 1, batches);
  p.scale = static_cast<float*>(step.data("scale", {Buffer::kF32}, ceil_div(batches, p.scale_batches), 4));
  p.out = step.floats("out", batches * p.m, 1);
  gemv(queue, p);
}

}  // namespace jax_nvfp4
