#include "delta/delta.h"

#include "ffi/step.h"

namespace jax_nvfp4 {
namespace {

using delta::kHeadDim, delta::kTaps;

// A projection without a buffer of its own follows the one before it, in each row of that one's buffer.
void read_projections(Step& step, delta::Params& p) {
  const struct {
    const char* name;
    int features;
    delta::Projection& field;
  } all[] = {{"qkv", p.channels(), p.qkv},
             {"z", p.value_heads.value * kHeadDim, p.z},
             {"a", p.value_heads.value, p.a},
             {"b", p.value_heads.value, p.b}};

  for (size_t first = 0, end; first < std::size(all); first = end) {
    int stride = all[first].features;
    for (end = first + 1; end < std::size(all) && !step.has_buffer(all[end].name); ++end)
      stride += all[end].features;
    Floats rest = step.floats(all[first].name, {.count = int64_t{p.sequences} * p.tokens * stride});
    for (size_t i = first; i < end; ++i) {
      all[i].field = {.first = rest, .row_bytes = stride * bytes_of(rest.dtype)};
      rest = rest.from(all[i].features);
    }
  }
}

}  // namespace

Operation read_gated_delta_rule(Step& step) {
  constexpr int kMostHeads = 1 << 12;
  delta::Params p = {};
  const int key_heads = step.integer("key_heads", 1, kMostHeads);
  const int value_heads = step.integer("value_heads", 1, kMostHeads);
  step.require(value_heads % key_heads == 0, "value_heads must be a multiple of key_heads");
  p.key_heads = Divisor::of(key_heads);
  p.value_heads = Divisor::of(value_heads);
  p.group = Divisor::of(step.flag("tiled_heads") ? 1 : value_heads / key_heads);
  p.eps = step.real("eps");

  // The tokens. The limit keeps every index of a warp or a CTA in an `int`.
  const int64_t channels = p.channels(), most = INT32_MAX / 8 / value_heads;
  const int64_t sequences = step.rows("slots", 1, INT32_MAX);
  p.sequences = sequences;
  p.tokens = sequences ? step.rows("out", value_heads * kHeadDim, most) / sequences : 0;
  const int64_t tokens = sequences * p.tokens;
  read_projections(step, p);
  p.out = step.floats("out", {.count = tokens * value_heads * kHeadDim});
  p.slots = step.array<int32_t>("slots", {.count = sequences, .types = {Buffer::kI32}});
  p.starts = step.array<int32_t>("starts", {.count = sequences, .types = {Buffer::kI32}});
  p.lengths = step.array<int32_t>("lengths", {.count = sequences, .types = {Buffer::kI32}, .optional = true});
  p.save_slots =
      step.array<int32_t>("save_slots", {.count = tokens, .types = {Buffer::kI32}, .optional = true});

  // The layer's weights.
  p.conv = step.floats("conv", {.count = channels * kTaps, .vector = kTaps});
  p.a_log = step.floats("a_log", {.count = value_heads});
  p.dt_bias = step.floats("dt_bias", {.count = value_heads});
  p.norm = step.floats("norm", {.count = kHeadDim});

  // The pool.
  const auto float32 = [&](const char* name, int64_t count, bool optional = false) {
    return step.array<float>(name,
                             {.count = count, .types = {Buffer::kF32}, .vector = 4, .optional = optional});
  };
  const auto in_place = [&](const char* name, const char* result, int64_t count) {
    float* const data = float32(result, count);
    step.updates(name, result);
    return data;
  };
  const int64_t capacity = step.rows("history", kTaps * channels, INT32_MAX);
  p.capacity = capacity;
  p.history = in_place("history", "history_out", capacity * kTaps * channels);
  p.recurrent = in_place("recurrent", "recurrent_out", capacity * value_heads * kHeadDim * kHeadDim);

  const bool is_decode = p.tokens <= 1;
  constexpr int kGateFloats = sizeof(delta::Gates) / sizeof(float);
  p.mixed = float32("mixed", tokens * channels, /*optional=*/is_decode);
  p.gates = reinterpret_cast<delta::Gates*>(float32("gates", tokens * value_heads * kGateFloats, is_decode));
  p.carried = float32("carried", sequences * (kTaps - 1) * channels, is_decode);
  return {.launch = [=](Queue& queue) { delta::gated_delta_rule(queue, p); },
          .draft = [=](const Gpu&) { return resident::draft_delta_rule(p); }};
}

}  // namespace jax_nvfp4
