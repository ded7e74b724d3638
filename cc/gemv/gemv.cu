// A warp takes four rows that are 32 apart, whose swizzled scales are adjacent, and a lane takes two blocks
// of each at a time. The warps along y take turns at K, and their number depends on K alone.

#include "arrays.cuh"
#include "divisor.h"
#include "gemv/e2m1.cuh"
#include "gemv/gemv.h"
#include "geometry.h"
#include "ptx.cuh"

namespace jax_nvfp4 {
namespace {

constexpr int kRows = 4, kPanel = 128, kStride = kPanel / kRows;  // rows of a warp, and of a swizzled tile
constexpr int kWarpBlocks = 64, kWarps = 4, kMostTurns = 4;

// Two blocks of a row. One that does not exist has zeros for codes and scale.
struct Blocks {
  uint4 codes;
  uint32_t scales;
};

struct Turn {
  Blocks rows[kRows], vector;
};

// `Aligned` is for an even number of blocks, and arrays that are aligned to 16 bytes.
template <bool Aligned>
__device__ __forceinline__ uint4 load_codes(const uint8_t* from, bool second) {
  if constexpr (Aligned) return ptx::load_once(from);
  const uint2* halves = reinterpret_cast<const uint2*>(from);
  const uint2 low = halves[0], high = second ? halves[1] : uint2{};
  return {low.x, low.y, high.x, high.y};
}

template <bool Aligned>
__device__ __forceinline__ uint32_t load_scales(const uint8_t* from, bool second) {
  if constexpr (Aligned) return *reinterpret_cast<const uint16_t*>(from);
  return from[0] | (second ? from[1] << 8 : 0);
}

// Launched with a block of (32, turns, kWarps / turns).
template <bool Swizzled, bool Aligned>
__global__ void __launch_bounds__(32 * kWarps, 4)
    gemv_kernel(bool /*followed*/, const GemvParams p, const Divisor panels, const Divisor scale_batches) {
  __shared__ float shares[kWarps][32];
  const uint32_t unit = blockIdx.x * blockDim.z + threadIdx.z, lane = threadIdx.x;
  const uint32_t panel = unit / kStride, batch = panels.quotient(panel);
  const int first_row = panels.remainder(panel) * kPanel + unit % kStride;
  const int64_t padded = ceil_div(p.blocks, 4) * 4;

  // Rows past the last repeat it, and are not stored.
  const uint8_t *a[kRows], *a_scales[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int64_t row = int64_t{batch} * p.m + min(first_row + r * kStride, p.m - 1);
    a[r] = p.a + 8 * row * p.blocks;
    a_scales[r] =
        p.a_scales + (Swizzled ? panel * padded * kPanel + unit % kStride * 16 + 4 * r : row * p.blocks);
    ptx::keep(a[r]), ptx::keep(a_scales[r]);
  }
  const uint8_t* b = p.b + int64_t{batch} * 8 * p.blocks;
  const uint8_t* b_scales = p.b_scales + batch * (Swizzled ? padded * kPanel : p.blocks);
  ptx::keep(b), ptx::keep(b_scales);
  const float scale = p.scale[scale_batches.quotient(batch)];
  ptx::wait_for_previous_kernel();

  const uint32_t stride = kWarpBlocks * blockDim.y, blocks = p.blocks;
  const auto load = [&](Turn& turn, uint32_t start) {
    // A lane past the end reads the last blocks again, and multiplies them by zero.
    const uint32_t wanted = start + 2 * lane, block = min(wanted, (blocks - 1) & ~1u);
    const uint32_t at = Swizzled ? block / 4 * 4 * kPanel + block % 4 : block;
    const bool second = block + 1 < blocks;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      turn.rows[r].codes = load_codes<Aligned>(a[r] + 8 * block, second);
      if (!Swizzled || !Aligned) turn.rows[r].scales = load_scales<Aligned>(a_scales[r] + at, second);
    }
    if constexpr (Swizzled && Aligned) {
      const uint4 four = *reinterpret_cast<const uint4*>(a_scales[0] + (at & ~3u));
      turn.rows[0].scales = four.x, turn.rows[1].scales = four.y, turn.rows[2].scales = four.z,
      turn.rows[3].scales = four.w;
    }
    turn.vector.codes =
        Aligned ? *reinterpret_cast<const uint4*>(b + 8 * block) : load_codes<false>(b + 8 * block, second);
    turn.vector.scales = wanted == block ? load_scales<Aligned>(b_scales + at, second) : 0;
  };

  float sums[kRows] = {};
  const uint32_t table =
      kSmallMagnitudes + threadIdx.x / 32;  // a constant would be copied to a register at every use
  const auto multiply = [&](const Turn& turn, uint32_t start) {
    const uint4 codes = turn.vector.codes;
    const VectorBlock low({codes.x, codes.y}, table), high({codes.z, codes.w}, table);
    const uint32_t shared = e4m3_to_f16(turn.vector.scales);
    const uint32_t shift = Swizzled && Aligned ? min(start + 2 * lane, blocks - 2) % 4 * 8 : 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Blocks& row = turn.rows[r];
      const uint32_t own = e4m3_to_f16(row.scales >> shift);
      sums[r] = fmaf(low.dot({row.codes.x, row.codes.y}), to_float<f16>(own, 0) * to_float<f16>(shared, 0),
                     sums[r]);
      sums[r] = fmaf(high.dot({row.codes.z, row.codes.w}), to_float<f16>(own, 1) * to_float<f16>(shared, 1),
                     sums[r]);
    }
  };

  // One turn's loads are always in flight while the other is multiplied.
  Turn even, odd;
  uint32_t start = ptx::uniform(kWarpBlocks * threadIdx.y);
  load(even, start);
#pragma unroll 1
  for (;; start += 2 * stride) {
    if (start + stride < blocks) load(odd, start + stride);
    multiply(even, start);
    if (start + stride >= blocks) break;
    if (start + 2 * stride < blocks) load(even, start + 2 * stride);
    multiply(odd, start + stride);
    if (start + 2 * stride >= blocks) break;
  }

  // Each exchange halves the rows that a lane holds, until lane 8r has row r.
  const auto exchange = [&](float low, float high, int distance) {
    const bool upper = lane & distance;
    return __fadd_rn(upper ? high : low, __shfl_xor_sync(0xFFFFFFFF, upper ? low : high, distance));
  };
  float total =
      sum_over_lanes(exchange(exchange(sums[0], sums[2], 16), exchange(sums[1], sums[3], 16), 8), 8);
  if (blockDim.y > 1) {
    float (*const own)[32] = shares + threadIdx.z * blockDim.y;
    own[threadIdx.y][lane] = total;
    __syncthreads();
#pragma unroll 1
    for (int turn = 1; turn < blockDim.y; ++turn) total = __fadd_rn(total, own[turn][lane]);
  }
  const int row = first_row + lane / 8 * kStride;
  if (threadIdx.y == 0 && lane % 8 == 0 && row < p.m)
    store_one(p.out, int64_t{batch} * p.m + row, __fmul_rn(0.25f * total, scale));
}

}  // namespace

void gemv(Queue& queue, const GemvParams& p) {
  if (p.batches == 0 || p.m == 0) return;
  int turns = 1;
  while (turns < kMostTurns && p.blocks >= 16 * turns * kWarpBlocks) turns *= 2;

  const int panels = ceil_div(p.m, kPanel), units = kWarps / turns;
  const auto address = [](const uint8_t* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const bool aligned = p.blocks % 2 == 0 && (address(p.a) | address(p.b)) % 16 == 0 &&
                       (address(p.a_scales) | address(p.b_scales)) % (p.swizzled ? 16 : 2) == 0;
  const auto kernel = p.swizzled ? (aligned ? gemv_kernel<true, true> : gemv_kernel<true, false>)
                                 : (aligned ? gemv_kernel<false, true> : gemv_kernel<false, false>);
  queue.add(kernel, {dim3(p.batches * panels * (kStride / units)), dim3(32, turns, units)}, p,
            Divisor::of(panels), Divisor::of(p.scale_batches));
}

}  // namespace jax_nvfp4
