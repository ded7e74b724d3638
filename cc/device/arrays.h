// Arrays whose element type is known only at run time.
#pragma once

#include <cstdint>

namespace jax_nvfp4 {

enum class Dtype : int { kBf16, kF16, kF32, kE4M3 };

constexpr int bytes_of(Dtype dtype) {
  if (dtype == Dtype::kF32) return 4;
  return dtype == Dtype::kE4M3 ? 1 : 2;
}

// An optional one is absent where `data` is null.
struct Floats {
  void* data;
  Dtype dtype;

  constexpr explicit operator bool() const { return data != nullptr; }
  // The rest of the array, from this element on.
  constexpr Floats from(int64_t index) const {
    return {data ? static_cast<uint8_t*>(data) + index * bytes_of(dtype) : nullptr, dtype};
  }
};

}  // namespace jax_nvfp4
