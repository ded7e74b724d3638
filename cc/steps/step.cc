#include "steps/step.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <map>

namespace jax_nvfp4 {
namespace {

// Removes and returns what comes before the separator.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), first.size() + 1));
  return first;
}

}  // namespace

Step::Step(std::string_view line, const std::vector<Buffer>& buffers)
    : buffers_(buffers), operation_(take(line, ' ')) {
  while (!line.empty()) {
    std::string_view value = take(line, ' ');
    const std::string_view name = take(value, '=');
    fields_.emplace_back(name, value);
  }
}

void Step::require(bool condition, const std::string& otherwise) const {
  if (!condition) throw std::invalid_argument(std::string(operation_) + ": " + otherwise);
}

bool Step::has(std::string_view name) const {
  return std::any_of(fields_.begin(), fields_.end(), [&](const auto& field) { return field.first == name; });
}

std::string_view Step::text(std::string_view name) const {
  for (const auto& field : fields_) {
    if (field.first == name) return field.second;
  }
  require(false, std::string(name) + " is missing");
  return {};
}

int Step::integer(std::string_view name, int64_t least, int64_t most) const {
  const std::string_view digits = text(name);
  int64_t value = least - 1;
  std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (value < least || value > most) {
    require(false, std::string(name) + " is " + std::string(digits) + "; it must be from " +
                       std::to_string(least) + " to " + std::to_string(most));
  }
  return value;
}

// It is written as the integer that has its bits, which no locale changes.
float Step::real(std::string_view name) const {
  const int32_t bits = integer(name, INT32_MIN);
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

const Buffer& Step::buffer(std::string_view name) const {
  return buffers_[integer(name, 0, int64_t(buffers_.size()) - 1)];
}

int64_t Step::rows(std::string_view name, int64_t length, int64_t most) const {
  const int64_t count = buffer(name).count / length;
  if (count > most) require(false, std::string(name) + " is too large; split the call");
  return count;
}

void* Step::data(std::string_view name, std::initializer_list<Buffer::Type> types, int64_t count,
                 int alignment) const {
  const Buffer& own = buffer(name);
  if (own.count != count || std::find(types.begin(), types.end(), own.type) == types.end()) {
    require(false, std::string(name) + " has the wrong size or type");
  }
  // XLA aligns its buffers, but a slice that it fused into this call points inside one.
  if (reinterpret_cast<uintptr_t>(own.data) % alignment) {
    require(false, std::string(name) +
                       " is misaligned; pass the slice through jax.lax.optimization_barrier to copy it");
  }
  return own.data;
}

Floats Step::floats(std::string_view name, int64_t count, int together, bool required,
                    std::initializer_list<Buffer::Type> types) const {
  if (!required && !has(name)) return {};
  const auto dtype = static_cast<Dtype>(buffer(name).type);
  return {data(name, types, count, std::min(16, together * bytes_of(dtype))), dtype};
}

void run_program(std::string_view program, const std::vector<Buffer>& buffers, Queue& queue) {
  static const std::map<std::string_view, void (*)(const Step&, Queue&)> operations = {
      {"matmul", run_matmul},
      {"fused_qkv", run_fused_qkv},
      {"paged_attention", run_paged_attention},
      {"nvfp4_gemv", run_nvfp4_gemv},
      {"logsumexp", run_logsumexp}};
  while (!program.empty()) {
    const Step step(take(program, '\n'), buffers);
    const auto operation = operations.find(step.operation());
    step.require(operation != operations.end(), "this build has no such operation");
    operation->second(step, queue);
  }
}

}  // namespace jax_nvfp4
