#include "ffi/step.h"

#include <algorithm>

namespace jax_nvfp4 {
namespace {

const std::map<std::string_view, Operation (*)(Step&)> kOperations = {
    {"matmul", read_matmul},
    {"fused_qkv", read_fused_qkv},
    {"paged_attention", read_paged_attention},
    {"nvfp4_gemv", read_nvfp4_gemv},
    {"logsumexp", read_logsumexp},
    {"rms_norm", read_rms_norm},
    {"route", read_route},
    {"sample", read_sample},
    {"expert_matmul", read_expert_matmul},
    {"gated_delta_rule", read_gated_delta_rule},
};

// As in "option 'k'".
std::string named(const char* kind, std::string_view name) {
  return std::string(kind) + " '" + std::string(name) + "'";
}

int element_bytes(Buffer::Type type) {
  constexpr int kBytes[] = {2, 2, 4, 1, 1, 4, 4, 8};
  static_assert(std::size(kBytes) == Buffer::kOther, "in the order of Buffer::Type");
  return kBytes[type];
}

}  // namespace

Operation Step::read_operation() {
  const auto reader = kOperations.find(operation_);
  require(reader != kOperations.end(), "this build has no such operation");
  const Operation operation = reader->second(*this);
  refuse_unread(buffers_, "buffer");
  refuse_unread(options_, "option");
  return operation;
}

resident::ChainOptions Step::read_chain() {
  constexpr int kWords = sizeof(resident::Signals) / sizeof(uint32_t);
  const resident::ChainOptions chain = {
      .choice = flag("always_resident") ? resident::Choice::kResident : resident::Choice::kAuto,
      .signals = array<resident::Signals>("signals", {.count = kWords, .types = {Buffer::kU32}})};
  refuse_unread(buffers_, "buffer");
  refuse_unread(options_, "option");
  return chain;
}

void Step::fail(const std::string& why) const {
  throw std::invalid_argument(std::string(operation_) + ": " + why);
}

template <class Value>
const Value& Step::read(Fields<Value>& fields, const char* kind, std::string_view name) {
  const auto field = fields.find(name);
  if (field == fields.end()) fail(named(kind, name) + " is missing");
  field->second.was_read = true;
  return field->second.value;
}

template <class Value>
void Step::refuse_unread(const Fields<Value>& fields, const char* kind) const {
  for (const auto& [name, field] : fields) {
    if (!field.was_read) fail("unknown " + named(kind, name));
  }
}

template <class Type>
Type Step::option(std::string_view name, const char* type_name) {
  const Type* value = std::get_if<Type>(&read(options_, "option", name));
  if (!value) fail(named("option", name) + " must be " + type_name);
  return *value;
}

int Step::integer(std::string_view name, int64_t least, int64_t most) {
  const int64_t value = option<int64_t>(name, "an integer");
  if (value < least || value > most) {
    fail(std::string(name) + " is " + std::to_string(value) + "; it must be from " + std::to_string(least) +
         " to " + std::to_string(most));
  }
  return value;
}

float Step::real(std::string_view name) { return option<float>(name, "a float32"); }
bool Step::flag(std::string_view name) { return option<bool>(name, "a bool"); }
std::string_view Step::text(std::string_view name) { return option<std::string_view>(name, "a string"); }

const Buffer& Step::buffer(std::string_view name) { return read(buffers_, "buffer", name); }

int64_t Step::rows(std::string_view name, int64_t length, int64_t most) {
  const int64_t count = buffer(name).count / length;
  if (count > most) fail(std::string(name) + " is too large; split the call");
  return count;
}

void* Step::checked_data(std::string_view name, const Expected& expected) {
  if (expected.optional && !has_buffer(name)) return nullptr;
  const Buffer& own = buffer(name);
  if (own.count != expected.count || std::ranges::count(expected.types, own.type) == 0) {
    fail(std::string(name) + " has the wrong size or type");
  }
  // XLA aligns its buffers, but a slice that it fused into this call points inside one. No access is wider
  // than 16 bytes.
  if (reinterpret_cast<uintptr_t>(own.data) % std::min(16, expected.vector * element_bytes(own.type))) {
    fail(std::string(name) +
         " is misaligned; pass the slice through jax.lax.optimization_barrier to copy it");
  }
  return own.data;
}

Floats Step::floats(std::string_view name, const Expected& expected) {
  void* const data = checked_data(name, expected);
  return has_buffer(name) ? Floats{data, static_cast<Dtype>(buffer(name).type)} : Floats{};
}

void Step::updates(std::string_view operand, std::string_view result) {
  const Buffer& to = buffer(result);
  const void* const from = checked_data(operand, {.count = to.count, .types = {to.type}});
  if (from != to.data && to.count > 0) copies_.push_back({to.data, from, to.count * element_bytes(to.type)});
}

int read_head_dim(Step& step) {
  const int head_dim = step.integer("head_dim");
  step.require(head_dim == 64 || head_dim == 128 || head_dim == 256 || head_dim == 512,
               "head_dim must be 64, 128, 256 or 512");
  return head_dim;
}

}  // namespace jax_nvfp4
