// Here a *block* is 16 inputs with one scale, and a *panel* is the 128 rows of one tile of the scales'
// swizzle.
//
// A warp takes four rows of a panel that are 32 apart, whose swizzled scales are adjacent, and a lane takes
// two blocks of each at a time. The warps along y split K by taking turns, and their number depends on K
// alone.

#include "device/arrays.cuh"
#include "device/divisor.h"
#include "device/pdl.cuh"
#include "gemv/e2m1.cuh"
#include "gemv/gemv.h"
#include "geometry.h"

namespace jax_nvfp4 {
namespace {

constexpr int kRows = 4;  // of a warp
constexpr int kPanel = 128;
constexpr int kStride = kPanel / kRows;  // between a warp's rows
constexpr int kWarpBlocks = 64;          // of each row, in one turn
constexpr int kWarps = 4;

// Two blocks of a row. One that does not exist has zeros for codes and scale.
struct Blocks {
  uint4 codes;
  uint32_t scales;
};

// What a lane loads in one turn.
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

// Launched with a block of (32, warps along K, warps with different rows).
template <bool Swizzled, bool Aligned>
__global__ void __launch_bounds__(32 * kWarps, 4)
    gemv_kernel(Pdl pdl, const GemvParams p, const Divisor panels, const Divisor scale_batches) {
  __shared__ float warp_sums[kWarps][32];

  // The warp's rows. `row_group` counts the sets of four through all panels and batches.
  const uint32_t row_group = blockIdx.x * blockDim.z + threadIdx.z, lane = threadIdx.x;
  const uint32_t panel = row_group / kStride, batch = panels.quotient(panel);
  const int first_row = panels.remainder(panel) * kPanel + row_group % kStride;
  const int64_t padded = round_up(p.blocks, 4);

  // Rows past the last repeat it, and are not stored.
  const uint8_t *a[kRows], *a_scales[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int64_t row = int64_t{batch} * p.m + min(first_row + r * kStride, p.m - 1);
    a[r] = p.a + 8 * row * p.blocks;
    a_scales[r] =
        p.a_scales + (Swizzled ? panel * padded * kPanel + row_group % kStride * 16 + 4 * r : row * p.blocks);
    ptx::pin_pointer(a[r]);
    ptx::pin_pointer(a_scales[r]);
  }
  const uint8_t* b = p.b + int64_t{batch} * 8 * p.blocks;
  const uint8_t* b_scales = p.b_scales + batch * (Swizzled ? padded * kPanel : p.blocks);
  ptx::pin_pointer(b);
  ptx::pin_pointer(b_scales);
  const float scale = p.scale[scale_batches.quotient(batch)];
  wait_for_previous_kernel();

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
    if constexpr (Swizzled && Aligned) {  // one load has four blocks' scales for all four rows
      const uint4 four = *reinterpret_cast<const uint4*>(a_scales[0] + (at & ~3u));
      turn.rows[0].scales = four.x;
      turn.rows[1].scales = four.y;
      turn.rows[2].scales = four.z;
      turn.rows[3].scales = four.w;
    }
    turn.vector.codes =
        Aligned ? *reinterpret_cast<const uint4*>(b + 8 * block) : load_codes<false>(b + 8 * block, second);
    turn.vector.scales = wanted == block ? load_scales<Aligned>(b_scales + at, second) : 0;
  };

  float sums[kRows] = {};
  // This adds zero. A constant that the compiler could see would be copied to a register at every use.
  const uint32_t table = kSmallMagnitudes + threadIdx.x / 32;
  const auto multiply = [&](const Turn& turn, uint32_t start) {
    const uint4 codes = turn.vector.codes;
    const VectorBlock low({codes.x, codes.y}, table), high({codes.z, codes.w}, table);
    const uint32_t of_vector = e4m3_to_f16(turn.vector.scales);
    const uint32_t shift = Swizzled && Aligned ? min(start + 2 * lane, blocks - 2) % 4 * 8 : 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Blocks& row = turn.rows[r];
      const uint32_t of_row = e4m3_to_f16(row.scales >> shift);
      sums[r] = fmaf(low.dot({row.codes.x, row.codes.y}),
                     to_float<f16>(of_row, 0) * to_float<f16>(of_vector, 0), sums[r]);
      sums[r] = fmaf(high.dot({row.codes.z, row.codes.w}),
                     to_float<f16>(of_row, 1) * to_float<f16>(of_vector, 1), sums[r]);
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

  // Sum over the lanes, and then over the warps along K. Each exchange halves the rows that a lane holds,
  // until lane 8r has row r.
  const auto exchange = [&](float low, float high, int distance) {
    const bool upper = lane & distance;
    return __fadd_rn(upper ? high : low, __shfl_xor_sync(ptx::kAllLanes, upper ? low : high, distance));
  };
  float total =
      sum_over_lanes(exchange(exchange(sums[0], sums[2], 16), exchange(sums[1], sums[3], 16), 8), 8);
  if (blockDim.y > 1) {
    float (*const own)[32] = warp_sums + threadIdx.z * blockDim.y;
    own[threadIdx.y][lane] = total;
    __syncthreads();
#pragma unroll 1
    for (int turn = 1; turn < blockDim.y; ++turn) total = __fadd_rn(total, own[turn][lane]);
  }
  const int row = first_row + lane / 8 * kStride;
  if (threadIdx.y == 0 && lane % 8 == 0 && row < p.m) {  // both operands' codes were doubled
    store_one(p.out, int64_t{batch} * p.m + row, __fmul_rn(0.25f * total, scale));
  }
  flush_writes(pdl);
}

}  // namespace

void gemv(Queue& queue, const GemvParams& p) {
  if (p.batches == 0 || p.m == 0) return;
  int warps_k = 1;  // doubled as long as each warp keeps eight turns
  while (warps_k < kWarps && p.blocks >= 16 * warps_k * kWarpBlocks) warps_k *= 2;

  const int panels = ceil_div(p.m, kPanel), row_groups = kWarps / warps_k;
  const auto address = [](const uint8_t* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const bool aligned = p.blocks % 2 == 0 && (address(p.a) | address(p.b)) % 16 == 0 &&
                       (address(p.a_scales) | address(p.b_scales)) % (p.swizzled ? 16 : 2) == 0;
  const decltype(&gemv_kernel<false, false>) kernels[2][2] = {
      {gemv_kernel<false, false>, gemv_kernel<false, true>},
      {gemv_kernel<true, false>, gemv_kernel<true, true>}};
  queue.add(
      "gemv", kernels[p.swizzled][aligned],
      {.grid = dim3(p.batches * panels * (kStride / row_groups)), .block = dim3(32, warps_k, row_groups)}, p,
      Divisor::of(panels), Divisor::of(p.scale_batches));
}

}  // namespace jax_nvfp4
