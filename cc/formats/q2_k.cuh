// Q2_K: a weight is d * f * code - dmin * m, with a code of 2 bits, and 4-bit f and m for every MMA step.
//
// With a group in every step, working out its scale and offset in float32 would cost more than the codes do.
// But the integers are so short that their products are exact in bfloat16, two to an instruction.
//
// The side words are d, dmin, `ratio`, and then a byte for each step with f in its low nibble and m in its
// high one. Word i of the codes holds register i of all eight steps. As in `integer_codes.cuh`, a masked
// field of the low byte is a bfloat16: that byte times 2^-133.
#pragma once

#include <cmath>

#include "formats/tile.cuh"

namespace jax_nvfp4 {

struct Q2K : Policy {
  using Tile = jax_nvfp4::Tile<2, 7>;
  enum { kD, kDmin, kRatio, kGroups };  // the side words

  // As near to 1 as it can be while `kLiftMinimum` times the largest float16 is finite.
  static constexpr int kExponent = -18;
  static constexpr float kRescale = 1 << -kExponent;
  // `minima` are m * 2^-129, and 2 to this makes them m * 2^kExponent.
  static constexpr int kLiftMinimum = kExponent + 129;

  // Where a step's codes stay in the low byte. Four steps share one shift that way.
  static constexpr int place(int step) { return 2 * (step % 4); }

  // Two codes, times 2^(place - 133).
  static JAX_NVFP4_INLINE uint32_t codes(const Tile& tile, int step, int reg) {
    return tile.codes[reg] >> (step / 4 * 8) & both(3 << place(step));
  }

  // Both outputs' f and m, in the low byte of each half.
  static JAX_NVFP4_INLINE uint32_t group(const Tile& tile, int step) {
    return tile.side[kGroups + step / 2] >> (step % 2 * 8);
  }

  static JAX_NVFP4_INLINE uint32_t minima(const Tile& tile, int step) {
    return group(tile, step) & both(0xF0);
  }

  // Both outputs' f, so scaled that a product with `codes` is f * code * 2^kExponent. With f as its mantissa,
  // a power of two grows by f / 128 of itself.
  static JAX_NVFP4_INLINE uint32_t multipliers(const Tile& tile, int step) {
    const uint32_t power = power_of_two<bf16>(kExponent + 133 - place(step) + 7);
    return add_bf16(mask_and_set(group(tile, step), both(0x0F), power), negate(power));
  }
};

// For float32 activations: the terms are f * code and m, and d and -dmin multiply their sums.
struct ExactQ2K : Q2K {
  static constexpr int kWeightTerms = 2;
  static constexpr int kScaleSteps = 2;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
    const uint32_t f = multipliers(tile, step);
    const uint32_t m = minima(tile, step);
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      a[0][reg] = mul<bf16>(codes(tile, step, reg), broadcast<bf16>(f, output_of(reg)));
      a[1][reg] = mul<bf16>(broadcast<bf16>(m, output_of(reg)), power_of_two<bf16>(kLiftMinimum));
    }
  }

  static JAX_NVFP4_INLINE void factors(const Tile& tile, int /*step*/, float2 (&f)[kWeightTerms]) {
    f[0] = {to_float<f16>(tile.side[kD], 0), to_float<f16>(tile.side[kD], 1)};
    f[1] = {-to_float<f16>(tile.side[kDmin], 0), -to_float<f16>(tile.side[kDmin], 1)};
  }
};

// For 16-bit activations. The two parts of a weight often cancel, so neither may be rounded first. The packer
// stores `ratio`, which is dmin / d to four bits, and
//
//   d * f * code - dmin * m  =  d * (f * code - ratio * m) + (ratio * d - dmin) * m
//
// In the first bracket both products are exact, and that is where the cancelling happens. The second term is
// at most a sixteenth of the offset, so rounding it costs little.
struct RoundedQ2K : Q2K {
  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
    // The same in every step, so the compiler works these out once.
    float d[2], excess[2];
#pragma unroll
    for (int output = 0; output < 2; ++output) {
      d[output] = to_float<f16>(tile.side[kD], output);
      excess[output] = fmaf(to_float<bf16>(tile.side[kRatio], output), d[output],
                            -to_float<f16>(tile.side[kDmin], output));
    }
    const uint32_t lift = power_of_two<bf16>(kLiftMinimum);
    const uint32_t scales = round_to<bf16>(d[0], d[1]);
    const uint32_t minus_ratios = mul<bf16>(tile.side[kRatio], negate(lift));
    const uint32_t excesses = mul<bf16>(round_to<bf16>(excess[0], excess[1]), lift);

    const uint32_t f = multipliers(tile, step);
    const uint32_t m = minima(tile, step);
    const uint32_t minus_centres = mul<bf16>(m, minus_ratios);
    const uint32_t remainders = mul<bf16>(m, excesses);
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const int output = output_of(reg);
      const uint32_t centred = fma_bf16(codes(tile, step, reg), broadcast<bf16>(f, output),
                                        broadcast<bf16>(minus_centres, output));
      a[0][reg] = fma_bf16(centred, broadcast<bf16>(scales, output), broadcast<bf16>(remainders, output));
    }
  }
};

}  // namespace jax_nvfp4
