// What the steps that multiply by a packed weight read alike.
#pragma once

#include "ffi/step.h"
#include "matmul/matmul.h"

namespace jax_nvfp4 {

// Parameters with `n`, and the option `k`.
inline MatmulParams read_sides(Step& step, int n) {
  const MatmulParams p = {.n = n, .k = step.integer("k", 8, kLargestSide)};
  step.require(p.k % 8 == 0, "k must be padded to a multiple of 8");
  step.require(p.n <= kLargestSide && int64_t{p.n} * p.k <= kLargestWeight,
               "the weight has more than 2^38 elements, or 2^29 outputs");
  return p;
}

struct WeightShape {
  int n, k;
  int stack = 1;         // how many weights
  int scale_vector = 1;  // outputs whose scales the kernel reads at once
};

inline Weight read_weight(Step& step, const std::string& prefix, const Variant& variant, WeightShape shape) {
  const int64_t outputs = int64_t{shape.stack} * shape.n;
  const int64_t blocks = int64_t{shape.stack} * ceil_div(shape.n, kBlockN) * ceil_div(shape.k, kChunkK);
  step.require(blocks <= UINT32_MAX, "the stack is too large");
  int64_t words = blocks * kTilesPerBlock * variant.traits.tile_bytes / 4;
  int row_length = 0;
  if (variant.traits.is_float32()) {  // its rows are not padded
    row_length = step.rows(prefix + "packed", outputs, shape.k);
    step.require(round_up(row_length, 8) == shape.k, "the float32 weight has too few inputs for k");
    words = outputs * row_length;
  }
  const bool per_output = step.buffer(prefix + "scale").count > shape.stack;
  return {.packed =
              step.array<uint8_t>(prefix + "packed", {.count = words, .types = {Buffer::kU32}, .vector = 4}),
          .scale = step.array<float>(prefix + "scale", {.count = per_output ? outputs : shape.stack,
                                                        .types = {Buffer::kF32},
                                                        .vector = per_output ? shape.scale_vector : 1}),
          .scale_per_output = per_output,
          .row_length = row_length};
}

inline Glu read_glu(Step& step, int n) {
  const std::string_view name = step.text("glu");
  const auto found = std::ranges::find(kGluNames, name);
  if (found == std::end(kGluNames)) {
    step.fail("glu is '" + std::string(name) + "'; it must be 'none', 'silu', 'gelu' or 'clamped_silu'");
  }
  const Glu glu = Glu(found - kGluNames);
  step.require(glu == Glu::kNone || (n % 2 == 0 && !step.has_buffer("residual")),
               "a GLU needs an even n, and no residual");
  return glu;
}

}  // namespace jax_nvfp4
