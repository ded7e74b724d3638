// A custom call is a list of *steps*: one operation each, with its buffers and its typed options.
//
// Python owns the shape contract. A step checks what memory safety needs, and throws `std::invalid_argument`.
// It also refuses any buffer or option that its operation did not read, so nothing is silently ignored.
#pragma once

#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <variant>

#include "device/arrays.h"
#include "resident/chain.h"

namespace jax_nvfp4 {

using resident::Operation;

// Steps see no shapes. Row counts follow from the buffers' sizes, so that they may be symbolic in Python.
struct Buffer {
  enum Type { kBf16, kF16, kF32, kE4M3, kU8, kU32, kI32, kI64, kOther };  // the floats as in `Dtype`

  void* data;
  int64_t count;  // of elements
  Type type;
};

using Types = std::initializer_list<Buffer::Type>;
constexpr Types kWideFloats = {Buffer::kBf16, Buffer::kF16, Buffer::kF32};
constexpr Types kAnyFloat = {Buffer::kBf16, Buffer::kF16, Buffer::kF32, Buffer::kE4M3};

// `std::monostate` stands for an attribute of any other type.
using Option = std::variant<std::monostate, int64_t, float, bool, std::string_view>;

// What a kernel needs of a buffer.
struct Expected {
  int64_t count;
  Types types = kWideFloats;
  int vector = 1;         // elements that it accesses at once, which sets the alignment
  bool optional = false;  // if so, a step without the buffer gives null
};

// An operand that its result must start out as.
struct Copy {
  void* to;
  const void* from;
  int64_t bytes;
};

class Step {
 public:
  explicit Step(std::string_view operation) : operation_(operation) {}

  void set_buffer(std::string_view name, Buffer buffer) { buffers_[name] = {.value = buffer}; }
  void set_option(std::string_view name, Option option) { options_[name] = {.value = option}; }

  // Checks all of it, and launches nothing.
  Operation read_operation();
  // The same for the call's attribute `chain`, which has the form of a step.
  resident::ChainOptions read_chain();
  // What must be done before the operation.
  const std::vector<Copy>& copies() const { return copies_; }

  // The rest is for the operations, in `steps/`.

  int integer(std::string_view name, int64_t least = 1, int64_t most = INT32_MAX);
  float real(std::string_view name);
  bool flag(std::string_view name);
  std::string_view text(std::string_view name);

  bool has_buffer(std::string_view name) const { return buffers_.contains(name); }
  const Buffer& buffer(std::string_view name);

  // How many rows of `length` elements the buffer holds.
  int64_t rows(std::string_view name, int64_t length, int64_t most = INT64_MAX);

  template <class Element>
  Element* array(std::string_view name, const Expected& expected) {
    return static_cast<Element*>(checked_data(name, expected));
  }
  Floats floats(std::string_view name, const Expected& expected);
  // For a `result` that overwrites an operand. XLA gives the two the same memory, except where it has the
  // result written straight into a larger array, such as a scan's outputs. The operand is then among the
  // `copies`.
  void updates(std::string_view operand, std::string_view result);
  const float* scalar(std::string_view name, bool optional = false) {
    return array<float>(name, {.count = 1, .types = {Buffer::kF32}, .optional = optional});
  }

  [[noreturn]] void fail(const std::string& why) const;
  void require(bool condition, const char* otherwise) const {
    if (!condition) fail(otherwise);
  }

 private:
  template <class Value>
  struct Field {
    Value value;
    bool was_read = false;
  };
  template <class Value>
  using Fields = std::map<std::string_view, Field<Value>>;

  template <class Value>
  const Value& read(Fields<Value>& fields, const char* kind, std::string_view name);
  template <class Value>
  void refuse_unread(const Fields<Value>& fields, const char* kind) const;
  template <class Type>
  Type option(std::string_view name, const char* type_name);
  void* checked_data(std::string_view name, const Expected& expected);

  std::string_view operation_;
  Fields<Buffer> buffers_;
  Fields<Option> options_;
  std::vector<Copy> copies_;
};

Operation read_matmul(Step& step);
Operation read_fused_qkv(Step& step);
Operation read_paged_attention(Step& step);
Operation read_nvfp4_gemv(Step& step);
Operation read_logsumexp(Step& step);
Operation read_rms_norm(Step& step);
Operation read_route(Step& step);
Operation read_sample(Step& step);
Operation read_expert_matmul(Step& step);
Operation read_gated_delta_rule(Step& step);

// The option `head_dim`, if the kernels are built for it.
int read_head_dim(Step& step);

}  // namespace jax_nvfp4
