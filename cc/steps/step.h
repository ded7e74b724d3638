// One operation of a custom call, with its buffers. Python owns the shape contract; a step checks what memory
// safety needs, and throws `std::invalid_argument`.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "arrays.h"
#include "queue.h"

namespace jax_nvfp4 {

struct Buffer {
  enum Type { kBf16, kF16, kF32, kE4M3, kU8, kU32, kI32, kI64, kOther };  // the floats as in `Dtype`

  void* data;
  int64_t count;
  Type type;
};

constexpr std::initializer_list<Buffer::Type> kWideFloats = {Buffer::kBf16, Buffer::kF16, Buffer::kF32};
constexpr std::initializer_list<Buffer::Type> kAnyFloat = {Buffer::kBf16, Buffer::kF16, Buffer::kF32,
                                                           Buffer::kE4M3};

// A line such as "matmul x=0 packed=1 scale=2 out=3 format=nvfp4 k=4096 n=1024". A buffer's value is its
// index among the call's operands and then its results. Row counts follow from the buffers' sizes, so that
// they may be symbolic.
class Step {
 public:
  Step(std::string_view line, const std::vector<Buffer>& buffers);

  std::string_view operation() const { return operation_; }
  bool has(std::string_view name) const;
  std::string_view text(std::string_view name) const;
  float real(std::string_view name) const;
  int integer(std::string_view name, int64_t least = 1, int64_t most = INT32_MAX) const;

  const Buffer& buffer(std::string_view name) const;

  // How many rows of `length` elements the buffer holds.
  int64_t rows(std::string_view name, int64_t length, int64_t most = INT64_MAX) const;

  // `alignment` is in bytes.
  void* data(std::string_view name, std::initializer_list<Buffer::Type> types, int64_t count,
             int alignment) const;

  // Absent, if the step has no such buffer and it is not `required`. The kernel accesses `together` elements
  // at once.
  Floats floats(std::string_view name, int64_t count, int together, bool required = true,
                std::initializer_list<Buffer::Type> types = kWideFloats) const;

  const float* scalar(std::string_view name, bool required = true) const {
    return static_cast<const float*>(floats(name, 1, 1, required, {Buffer::kF32}).data);
  }

  void require(bool condition, const std::string& otherwise) const;

 private:
  const std::vector<Buffer>& buffers_;
  std::string_view operation_;
  std::vector<std::pair<std::string_view, std::string_view>> fields_;
};

// Runs a step per line.
void run_program(std::string_view program, const std::vector<Buffer>& buffers, Queue& queue);

void run_matmul(const Step& step, Queue& queue);
void run_fused_qkv(const Step& step, Queue& queue);
void run_paged_attention(const Step& step, Queue& queue);
void run_nvfp4_gemv(const Step& step, Queue& queue);
void run_logsumexp(const Step& step, Queue& queue);

}  // namespace jax_nvfp4
