#include "gemv/gemv.h"

#include <algorithm>

#include "ffi/step.h"
#include "geometry.h"

namespace jax_nvfp4 {

Operation read_nvfp4_gemv(Step& step) {
  GemvParams p = {};
  p.m = step.integer("m", 0, 1 << 30);
  p.blocks = step.integer("blocks", 1, 1 << 24);
  p.swizzled = step.flag("swizzled");
  const int64_t padded_m = round_up(p.m, 128), code_bytes = 8 * p.blocks;
  const int64_t batches =
      step.rows("b", code_bytes, INT32_MAX / (padded_m / 4 + 1));  // the kernel counts warps
  p.batches = batches;

  const auto bytes = [&](std::string_view name, int64_t per_batch, int vector) {
    return step.array<uint8_t>(
        name, {.count = batches * per_batch, .types = {Buffer::kU8, Buffer::kE4M3}, .vector = vector});
  };
  const int64_t scale_columns = p.swizzled ? round_up(p.blocks, 4) : p.blocks;
  p.a = bytes("a", p.m * code_bytes, 8);
  p.b = bytes("b", code_bytes, 8);
  p.a_scales = bytes("a_scales", (p.swizzled ? padded_m : p.m) * scale_columns, 1);
  p.b_scales = bytes("b_scales", (p.swizzled ? 128 : 1) * scale_columns, 1);
  p.out = step.floats("out", {.count = batches * p.m});

  const int64_t scales = step.buffer("scale").count;
  if (batches == 0) return {.launch = [](Queue&) {}};
  p.scale_batches = batches / std::clamp<int64_t>(scales, 1, batches);
  p.scale =
      step.array<float>("scale", {.count = ceil_div(batches, p.scale_batches), .types = {Buffer::kF32}});
  return {.launch = [=](Queue& queue) { gemv(queue, p); }};
}

}  // namespace jax_nvfp4
