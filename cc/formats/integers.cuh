// The policies of GGUF's integer formats, each made of a kind of codes and a kind of side data.
#pragma once

#include <cmath>

#include "formats/integer_codes.cuh"
#include "formats/integer_scales.cuh"

namespace jax_nvfp4 {

// For float32 activations: nothing is rounded to 16 bits. The tensor cores sum a group's codes times the
// activations, and its scale multiplies that sum. Where there are offsets, a second term of ones sums the
// activations alone, and the offset multiplies that.
template <class Codes, class Side>
struct ExactIntegers : Policy {
  using Tile = jax_nvfp4::Tile<Codes::kBits, Side::kWords>;
  static constexpr int kWeightTerms = Side::kHasOffsets ? 2 : 1;
  static constexpr int kScaleSteps = Side::kGroupSteps;
  static constexpr float kRescale = 1 << -kCodeExponent;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      a[0][reg] = Codes::pair(tile.codes, 4 * step + reg);
      if constexpr (Side::kHasOffsets) a[1][reg] = power_of_two<bf16>(kCodeExponent);
    }
  }

  static JAX_NVFP4_INLINE void factors(const Tile& tile, int step, float2 (&f)[kWeightTerms]) {
    const int group = step / Side::kGroupSteps;
    f[0] = {Side::scale(tile.side, group, 0), Side::scale(tile.side, group, 1)};
    if constexpr (Side::kHasOffsets) {
      constexpr float kMiddle = 1 << (Codes::kBits - 1);  // which the codes have lost
      f[1] = {fmaf(f[0].x, kMiddle, Side::offset(tile.side, group, 0)),
              fmaf(f[0].y, kMiddle, Side::offset(tile.side, group, 1))};
    }
  }
};

// For 16-bit activations and no offsets: the scale is rounded to bfloat16, and so is its product with a code.
template <class Codes, class Side>
struct ScaledIntegers : Policy {
  static_assert(!Side::kHasOffsets);
  using Tile = jax_nvfp4::Tile<Codes::kBits, Side::kWords>;
  static constexpr float kRescale = 1 << -kCodeExponent;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
    const int group = step / Side::kGroupSteps;
    const uint32_t scales =
        round_to<bf16>(Side::scale(tile.side, group, 0), Side::scale(tile.side, group, 1));
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      a[0][reg] = mul<bf16>(Codes::pair(tile.codes, 4 * step + reg), broadcast<bf16>(scales, output_of(reg)));
    }
  }
};

// A tile whose side data takes much arithmetic. The four lanes of a quad would all repeat it, so instead lane
// t prepares quarter t of the chunk, and hands the results to the others by shuffles.
//
// `Prepare::quarter(side)` gives `Prepare::kValues` words from side data whose first quarter is the lane's.
template <int Bits, class Side, class Prepare>
struct QuarteredTile {
  using Packed = Tile<Bits, Side::kWords>;
  static_assert((Side::kWords - Side::kCommonWords) % kQuadLanes == 0, "each lane needs words of its own");
  static constexpr int kCodeBits = Bits;
  static constexpr int kBytes = Packed::kBytes;

  uint32_t codes[Packed::kCodeWords];
#ifdef __CUDA_ARCH__
  uint32_t own[Prepare::kValues];
#else
  uint32_t all[kQuadLanes][Prepare::kValues];  // the host runs one lane at a time, so each does all the work
#endif

  JAX_NVFP4_INLINE void load(const void* tile, int lane) {
    const auto* words = static_cast<const uint32_t*>(tile);
    const int quad = lane / kQuadLanes;
#ifdef __CUDA_ARCH__
    prepare(words + Packed::kSideStart, quad, lane % kQuadLanes, own);
#else
    for (int t = 0; t < kQuadLanes; ++t) prepare(words + Packed::kSideStart, quad, t, all[t]);
#endif
    Packed::CodePlanes::load(codes, words, lane);
  }

  // Word `index` of what was prepared for the quarter that `step` is in.
  JAX_NVFP4_INLINE uint32_t prepared(int step, int index) const {
    const int quarter = step / (kSteps / kQuadLanes);
#ifdef __CUDA_ARCH__
    return from_quad_lane(own[index], quarter);
#else
    return all[quarter][index];
#endif
  }

 private:
  static JAX_NVFP4_INLINE void prepare(const uint32_t* planes, int quad, int quarter,
                                       uint32_t (&values)[Prepare::kValues]) {
    uint32_t side[Side::kWords] = {};
#pragma unroll
    for (int i = 0; i < Side::kCommonWords; ++i) side[i] = planes[Packed::SidePlanes::offset(i, quad)];
#pragma unroll
    for (int i = Side::kCommonWords; i < Side::kWords; i += kQuadLanes) {
      side[i] = planes[Packed::SidePlanes::offset(i + quarter, quad)];
    }
    Prepare::quarter(side, values);
  }
};

// `ScaledIntegers` for groups of 16, with the work on the scales shared out.
template <class Codes, class Side>
struct QuarteredIntegers : Policy {
  static_assert(Side::kGroupSteps == 1 && !Side::kHasOffsets);
  static constexpr float kRescale = 1 << -kCodeExponent;

  struct Prepare {
    static constexpr int kValues = 2;  // the scales of a quarter's two groups
    static JAX_NVFP4_INLINE void quarter(const uint32_t* side, uint32_t (&scales)[kValues]) {
#pragma unroll
      for (int group = 0; group < kValues; ++group) {
        scales[group] = round_to<bf16>(Side::scale(side, group, 0), Side::scale(side, group, 1));
      }
    }
  };
  using Tile = QuarteredTile<Codes::kBits, Side, Prepare>;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
    const uint32_t scales = tile.prepared(step, step % 2);
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      a[0][reg] = mul<bf16>(Codes::pair(tile.codes, 4 * step + reg), broadcast<bf16>(scales, output_of(reg)));
    }
  }
};

// For 16-bit activations, with offsets. For any centre c,
//
//   code * scale + offset  =  (code - c) * scale + (c * scale + offset)
//
// and the scale, the last bracket and the result are each rounded to bfloat16. That is accurate only if the
// two terms do not cancel, so c must be about the code whose weight is zero. No fixed c will do: in a group
// with an outlier, all other weights are near zero and their codes are near one end of the range.
template <class Codes, class Side>
struct CentredIntegers : Policy {
  static_assert(Side::kGroupSteps == 2 && Side::kHasOffsets);
  static constexpr float kRescale = 1 << -kCodeExponent;

  // -offset / scale, to within 6% and then rounded to a code, times 2^kCodeExponent.
  static JAX_NVFP4_INLINE float centre(float scale, float offset) {
    constexpr int kCodes = 1 << Codes::kBits;
    // A float's bits are nearly its logarithm, so subtracting them from a constant nearly inverts it. It is
    // finite for zero too. Lowering the constant's exponent field divides by the number of codes.
    constexpr uint32_t kInvert = 0x7EF311C7 - (Codes::kBits << 23);
    const float fraction = saturate(-offset * bit_cast<float>(kInvert - bit_cast<uint32_t>(scale)));
    // Floats of this size are one code apart, so adding it rounds to a whole code.
    constexpr float kRounder = 0x1p23f / kRescale;
    return fmaf(fraction, kCodes / kRescale, kRounder) - kRounder;
  }

  enum { kScales, kMinusCentres, kRemainders };
  struct Prepare {
    static constexpr int kValues = 3;
    static JAX_NVFP4_INLINE void quarter(const uint32_t* side, uint32_t (&values)[kValues]) {
      float scales[2], centres[2], remainders[2];
#pragma unroll
      for (int output = 0; output < 2; ++output) {
        const float offset = Side::offset(side, 0, output);
        scales[output] = Side::scale(side, 0, output);
        centres[output] = centre(scales[output], offset);
        remainders[output] = fmaf(centres[output], scales[output], offset * (1 / kRescale));
      }
      values[kScales] = round_to<bf16>(scales[0], scales[1]);
      values[kMinusCentres] = round_to<bf16>(-centres[0], -centres[1]);
      values[kRemainders] = round_to<bf16>(remainders[0], remainders[1]);
    }
  };
  using Tile = QuarteredTile<Codes::kBits, Side, Prepare>;

  static JAX_NVFP4_INLINE void decode(const Tile& tile, int step, uint32_t (&a)[kWeightTerms][4]) {
    const uint32_t minus_centres = tile.prepared(step, kMinusCentres);
    const uint32_t scales = tile.prepared(step, kScales);
    const uint32_t remainders = tile.prepared(step, kRemainders);
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const int output = output_of(reg);
      const uint32_t codes =
          centred_codes<Codes::kBits>(tile.codes, 4 * step + reg, broadcast<bf16>(minus_centres, output));
      a[0][reg] = fma_bf16(codes, broadcast<bf16>(scales, output), broadcast<bf16>(remainders, output));
    }
  }
};

// The usual policy for 16-bit activations.
template <class Codes, class Side>
using RoundedIntegers =
    std::conditional_t<Side::kHasOffsets, CentredIntegers<Codes, Side>, ScaledIntegers<Codes, Side>>;

}  // namespace jax_nvfp4
