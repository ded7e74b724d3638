// Division by a number that the host knows, which a kernel does by one multiplication.
#pragma once

#include <cstdint>

namespace jax_nvfp4 {

// For numbers from 0 to 2^31 - 1. `inverse` is 2^shift / value, rounded up, with the shift that makes it fill
// 32 bits. The rounding is then too small to reach a quotient.
struct Divisor {
  int value, shift;
  uint32_t inverse;

  static constexpr Divisor of(int value) {
    int shift = 31;
    while (int64_t{1} << (shift - 31) < value) ++shift;
    return {
        .value = value, .shift = shift, .inverse = uint32_t(((uint64_t{1} << shift) + value - 1) / value)};
  }
  constexpr int quotient(int number) const { return uint64_t{uint32_t(number)} * inverse >> shift; }
  constexpr int remainder(int number) const { return number - quotient(number) * value; }
};

}  // namespace jax_nvfp4
