// What a format is to the kernels, and how a lane reads its share of the packed weights.
//
// The weights are the MMA's A operand. A *tile* is 16 outputs by 128 inputs, which one warp multiplies in 8
// *steps* of 16 inputs. The four adjacent lanes of a *quad* hold the same two outputs. In a step, lane t of
// the quad has four registers, each with the weights of two adjacent inputs:
//
//                     inputs 2t, 2t + 1    inputs 2t + 8, 2t + 9
//     first output       register 0            register 2
//     second output      register 1            register 3
//
// A tile holds every lane's *codes*, and then every quad's *side data*: scales, minimums and the like. The
// low half of a side word belongs to the first output, and the high half to the second.
// `jax_nvfp4/_formats/layout.py` writes this layout.
#pragma once

#include "device/pairs.cuh"
#include "geometry.h"

namespace jax_nvfp4 {

constexpr int kQuadLanes = 4;
constexpr int kQuads = 32 / kQuadLanes;  // of a warp

#ifdef __CUDA_ARCH__
// The `value` of lane `source` of this lane's quad. Unlike `__shfl_sync` it is not volatile, so the compiler
// merges repeats. The constant makes segments of four lanes.
__device__ __forceinline__ uint32_t from_quad_lane(uint32_t value, int source) {
  uint32_t result;
  asm("shfl.sync.idx.b32 %0, %1, %2, 0x1C1F, 0xFFFFFFFF;" : "=r"(result) : "r"(value), "r"(source));
  return result;
}
#endif

// Which of the lane's two outputs a register of a step belongs to.
constexpr int output_of(int reg) { return reg % 2; }

// A *policy* is the type that tells the kernels how to decode a format. It derives from this one, overrides
// the traits that differ, and adds:
//
//   Tile                    what a lane keeps of a tile, with `kBytes`, `kCodeBits` and `load(tile, lane)`
//   decode(tile, step, a)   a step's A operands, `a[term][register]`. All lanes of a warp call it together.
//   factors(tile, step, f)  with `kScaleSteps`: what each term's sums are multiplied by, `f[term]`, for the
//                           first and the second output
//
// Steps are constants once the kernels' loops are unrolled, so arithmetic on them costs nothing.
struct Policy {
  // What the tensor cores multiply: bf16 or f16.
  using Type = bf16;
  // How many values of that type add up to one weight. Each term takes its own MMA.
  static constexpr int kWeightTerms = 1;
  // Zero if the decoded weights include their scales. Otherwise the tensor cores sum this many steps at a
  // time, and `factors` multiply those sums in float32.
  static constexpr int kScaleSteps = 0;
  // The power of two by which the decoded weights are too small. The epilogue multiplies by it.
  static constexpr float kRescale = 1;
  // Whether to build kernels with `fused_qkv`'s epilogue.
  static constexpr bool kFusesHeads = false;
};

// `Words` words for each of `Readers` readers. They are stored in *planes*, so that a warp's loads are as
// wide as they can be and have no bank conflict: four words of every reader while four remain, then two, then
// one.
template <int Words, int Readers>
struct Planes {
  static constexpr int kEndOfFours = Words / 4 * 4;
  static constexpr int kEndOfTwos = Words / 2 * 2;

  static JAX_NVFP4_INLINE void load(uint32_t* to, const uint32_t* from, int reader) {
#pragma unroll
    for (int i = 0; i < kEndOfFours; i += 4) {
      const uint4 words = reinterpret_cast<const uint4*>(from + i * Readers)[reader];
      to[i] = words.x;
      to[i + 1] = words.y;
      to[i + 2] = words.z;
      to[i + 3] = words.w;
    }
    if constexpr (kEndOfTwos > kEndOfFours) {
      const uint2 words = reinterpret_cast<const uint2*>(from + kEndOfFours * Readers)[reader];
      to[kEndOfFours] = words.x;
      to[kEndOfFours + 1] = words.y;
    }
    if constexpr (Words > kEndOfTwos) to[kEndOfTwos] = from[kEndOfTwos * Readers + reader];
  }

  // Where one word of a reader is.
  static constexpr int offset(int word, int reader) {
    int width = 4;
    if (word >= kEndOfFours) width = 2;
    if (word >= kEndOfTwos) width = 1;
    const int within = word & (width - 1);
    return (word - within) * Readers + reader * width + within;
  }
};

// A lane's codes, of `Bits` each, and its quad's `SideWords` words of side data.
template <int Bits, int SideWords>
struct Tile {
  static constexpr int kCodeBits = Bits;
  static constexpr int kCodeWords = 2 * Bits;  // a lane has 64 codes
  static constexpr int kSideStart = 32 * kCodeWords;
  static constexpr int kBytes = 4 * (kSideStart + kQuads * SideWords);
  static_assert(kBytes % 16 == 0, "tiles are copied 16 bytes at a time");

  using CodePlanes = Planes<kCodeWords, 32>;
  using SidePlanes = Planes<SideWords, kQuads>;

  uint32_t codes[kCodeWords];
  uint32_t side[SideWords ? SideWords : 1];

  JAX_NVFP4_INLINE void load(const void* tile, int lane) {
    const auto* words = static_cast<const uint32_t*>(tile);
    CodePlanes::load(codes, words, lane);
    SidePlanes::load(side, words + kSideStart, lane / kQuadLanes);
  }
};

}  // namespace jax_nvfp4
