// The `mma.sync` kernel: the portable path, and Hopper's where a segment is longer than one run.
//
//   CTA:   team 0: outputs 0..16T     warp 0: segment 0 | warp 1: segment 1 | ...
//          team 1: the next 16T       ...
//
// Each warp copies its own weights and activations through its own ring in shared memory, so warps meet only
// once, to add their segments.
#pragma once

#include "matmul/epilogue.cuh"
#include "mma.cuh"
#include "ptx.cuh"

namespace jax_nvfp4 {

struct WarpWork {
  Runs segment_chunks;
  int chunks, stages;
  int stage_bytes;  // of one warp
};

// Launched with a block of (32, segments, teams), and a grid of (groups, column blocks).
template <class Format, int Width, int Tiles = warp_tiles(Format::Tile::kBytes)>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    warp_kernel(bool /*followed*/, const Params p, const WarpWork work) {
  static_assert(Tiles <= 2 && kTilesPerBlock % Tiles == 0, "a warp's tiles must be adjacent in memory");
  static_assert(kMaxWarpStages == 4, "the waits below go up to three pending groups");
  constexpr int kTileBytes = Format::Tile::kBytes, kWeightBytes = Tiles * kTileBytes, kFragments = Width / 8;
  static_assert(Tiles * kFragments * kFragmentBytes <= kWeightBytes + (Width - 7) * kPaddedRowBytes,
                "the sums reuse a stage");
  extern __shared__ __align__(16) uint8_t rings[];

  const uint32_t lane = threadIdx.x, segment = threadIdx.y, segments = blockDim.y;
  const uint32_t tile = (blockIdx.x * blockDim.z + threadIdx.z) * Tiles;
  const int first_chunk = work.segment_chunks.first(segment);
  const int chunks = tile * kTileN < p.n ? work.segment_chunks.size(segment) : 0;
  const uint32_t ring_bytes = work.stages * work.stage_bytes;
  const uint32_t team_rings = ptx::shared_address(rings) + threadIdx.z * segments * ring_bytes;
  const uint32_t ring = team_rings + segment * ring_bytes;

  const uint32_t first_tile =
      (tile / kTilesPerBlock * work.chunks + first_chunk) * kTilesPerBlock + tile % kTilesPerBlock;
  const uint8_t* weights = p.w.packed + uint64_t{first_tile} * kTileBytes + 16 * lane;
  const auto copy_weights = [&](bool wanted, uint32_t stage) {
#pragma unroll
    for (int i = 0; i < kWeightBytes; i += 512) {
      ptx::copy16(wanted && (i + 512 <= kWeightBytes || i + 16 * lane < kWeightBytes), stage + i + 16 * lane,
                  weights + i);
    }
    weights += kTilesPerBlock * kTileBytes;
  };
  copy_weights(chunks > 0, ring);  // first of all: a small call is mostly the wait for these

  // Half a warp copies a row.
  const int first_column = blockIdx.y * Width, columns = min(Width, p.columns - first_column);
  int k = first_chunk * kChunkK + lane % 16 * 8;
  const auto* x = static_cast<const uint16_t*>(p.x.data) + int64_t{first_column + int(lane / 16)} * p.k;
  const uint32_t row_piece = kWeightBytes + lane / 16 * kPaddedRowBytes + lane % 16 * 16;
  const auto copy_activations = [&](bool wanted, uint32_t stage) {
    const int bytes = k < p.k ? 16 : 0;  // the tail must be zeros: NaN times a weight of zero is NaN
    const int rows = wanted ? columns - int(lane / 16) : 0;
    const uint16_t* from = x + min(k, p.k - 8);
#pragma unroll
    for (int i = 0; i < Width; i += 2, from += 2 * p.k) {
      ptx::copy16(i < rows, stage + row_piece + i * kPaddedRowBytes, from, bytes);
    }
    k += kChunkK;
  };

  // Weights need not wait for the kernel that writes the activations.
  const int early = p.early ? work.stages : 1;
  if (p.early) {
#pragma unroll 1
    for (int c = 1; c < early; ++c) copy_weights(c < chunks, ring + c * work.stage_bytes);
    ptx::wait_for_previous_kernel();
  }
#pragma unroll 1
  for (int c = 0; c < work.stages; ++c) {
    if (c >= early) copy_weights(c < chunks, ring + c * work.stage_bytes);
    copy_activations(c < chunks, ring + c * work.stage_bytes);
    ptx::commit_copies();
  }

  const int n = tile * kTileN + lane / 4 * 2;
  const Outputs first_outputs(p, n), last_outputs(p, n + (Tiles - 1) * kTileN);

  uint32_t matrix_rows[kFragments];
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {  // columns that do not exist repeat the last
    matrix_rows[f] = kWeightBytes + min(int(8 * f + lane % 8), columns - 1) * kPaddedRowBytes + lane / 8 * 16;
  }

  float4 totals[Tiles][kFragments] = {};
  uint32_t stage = ring;
#pragma unroll 1
  for (int run = 0; run < chunks; run += kLongestRun) {
    float4 sums[Tiles][kFragments] = {};
#pragma unroll 1
    for (int c = run; c < min(chunks, run + kLongestRun); ++c) {
      work.stages == 4   ? ptx::wait_copies<3>()
      : work.stages == 3 ? ptx::wait_copies<2>()
      : work.stages == 2 ? ptx::wait_copies<1>()
                         : ptx::wait_copies<0>();
      __syncwarp();

      typename Format::Tile packed[Tiles];
#pragma unroll
      for (int t = 0; t < Tiles; ++t) packed[t].load(ptx::shared_pointer(stage + t * kTileBytes), lane);
      uint32_t b[kFragments][4];  // two steps' worth
      float4 unscaled[Tiles][Format::kWeightTerms][kFragments] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int f = 0; f < kFragments && step % 2 == 0; ++f) {
          ptx::load_matrices(b[f], stage + matrix_rows[f] + 32 * step);
        }
#pragma unroll
        for (int t = 0; t < Tiles; ++t) {
          uint32_t a[Format::kWeightTerms][4];
          Format::decode(packed[t], step, a);
#pragma unroll
          for (int i = 0; i < Format::kWeightTerms * kFragments; ++i) {
            const int term = i / kFragments, f = i % kFragments;
            ptx::mma<typename Format::Type>(Format::kScaleSteps ? unscaled[t][term][f] : sums[t][f], a[term],
                                            b[f][step % 2 * 2], b[f][step % 2 * 2 + 1]);
          }
          if constexpr (Format::kScaleSteps > 0) {
            if ((step + 1) % Format::kScaleSteps) continue;
            float2 factors[Format::kWeightTerms];
            Format::factors(packed[t], step, factors);
#pragma unroll
            for (int i = 0; i < Format::kWeightTerms * kFragments; ++i) {
              float4& group = unscaled[t][i / kFragments][i % kFragments];
              add_scaled(sums[t][i % kFragments], group, factors[i / kFragments]);
              group = {};
            }
          }
        }
      }

      __syncwarp();
      if (c + work.stages < chunks) copy_weights(true, stage), copy_activations(true, stage);
      ptx::commit_copies();
      stage = stage + work.stage_bytes == ring + ring_bytes ? ring : stage + work.stage_bytes;
    }
#pragma unroll
    for (int i = 0; i < Tiles * kFragments; ++i) {
      float4& total = totals[i / kFragments][i % kFragments];
      total =
          run == 0 ? sums[i / kFragments][i % kFragments] : add(total, sums[i / kFragments][i % kFragments]);
    }
  }

  // The ring is idle now, and takes the sums. The team's warps then share out the fragments.
#pragma unroll
  for (int i = 0; i < Tiles * kFragments; ++i) {
    reinterpret_cast<float4*>(ptx::shared_pointer(ring + i * kFragmentBytes))[lane] =
        totals[i / kFragments][i % kFragments];
  }
  __syncthreads();
#pragma unroll 1
  for (int i = segment; i < Tiles * kFragments; i += segments) {
    const int t = i / kFragments;
    const float4 total[] = {add_segments(team_rings + i * kFragmentBytes + 16 * lane, ring_bytes, segments)};
    Outputs outputs = first_outputs;
    if (t) outputs = last_outputs;
    Destination<1>(p, n + t * kTileN, first_column + i % kFragments * 8 + lane % 4 * 2, p.columns)
        .store(p, outputs, total, Format::kRescale);
  }
}

}  // namespace jax_nvfp4
