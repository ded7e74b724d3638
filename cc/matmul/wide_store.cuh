// The wide kernel's epilogues that go through shared memory.
//
// A warp has only 16 outputs of a row, so its own stores are slow. Where it can, a team writes its 16-bit
// outputs into its half of a stage, and goes on to the next tile while a warp of the producer's warpgroup has
// the copy engine store them. A half is a row of 128 bytes for each column, or 64 with SwiGLU, and swizzled.
#pragma once

#include "matmul/wide_ring.cuh"

namespace jax_nvfp4 {

// Where a team and its storing warp meet.
__device__ __forceinline__ void hand_over(int team) { ptx::sync_threads(128 + 32, 2 + team); }

template <class Type, int Fragments>
__device__ __forceinline__ void stage_outputs(const Params& p, const Outputs& outputs, uint32_t box,
                                              const float4 (&sums)[Fragments], float lift) {
  const uint32_t pair = threadIdx.x % 128 / 4, quarter = threadIdx.x % 4;
  // Calls `write(address, values)` for each of the lane's columns.
  const auto for_columns = [&](int row_bytes, auto write) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t row = (2 * quarter + odd) * row_bytes;
      uint8_t* const to = ptx::shared_pointer(box + row + (pair * (row_bytes / 32) ^ row / 128 * 16));
#pragma unroll
      for (int f = 0; f < Fragments; ++f) {
        const float2 sum = odd ? float2{sums[f].y, sums[f].w} : float2{sums[f].x, sums[f].z};
        write(to + 8 * f * row_bytes, outputs.apply(sum, lift));
      }
    }
  };
  if (p.swiglu) {
    for_columns(64, [](uint8_t* to, float2 values) {
      *reinterpret_cast<uint16_t*>(to) = round_to<Type>(swiglu(values), 0);
    });
  } else if (p.residual) {
    for_columns(128, [](uint8_t* to, float2 values) {
      uint32_t& word = *reinterpret_cast<uint32_t*>(to);
      word = round_to<Type>(__fadd_rn(values.x, to_float<Type>(word, 0)),
                            __fadd_rn(values.y, to_float<Type>(word, 1)));
    });
  } else {
    for_columns(128, [](uint8_t* to, float2 values) {
      *reinterpret_cast<uint32_t*>(to) = round_to<Type>(values.x, values.y);
    });
  }
  ptx::publish_to_async();
}

// A team's storing warp, which releases the stage in the team's place.
template <class Ring>
__device__ __forceinline__ void store_staged(Ring ring, const Params& p, const CUtensorMap* out, int team) {
  const WideWork& work = ring.work;
  const bool leader = threadIdx.x % 32 == 0;
  if (leader) ptx::prefetch_map(out);
#pragma unroll 1
  for (int index = blockIdx.x; index < work.tiles; index += gridDim.x, ring.advance()) {
#pragma unroll 1
    for (int segment = work.first_segment(); segment < work.segments; segment += work.splitters)
      ring.stage = (ring.stage + work.segment_chunks.size(segment)) % work.stages;
    const WideTile tile(work, index);
    if (!tile.finishes(work, team)) continue;
    hand_over(team);
    if (leader) {
      ptx::store_box(out, (tile.first_block + team) * kBlockN >> p.swiglu, tile.column_block * p.span,
                     ring.box(team));
    }
    ring.speak_for(4 * kWideTeams / tile.teams);
    ring.drain_stage();
  }
  if (leader) ptx::wait_for_stored_boxes();  // XLA's next kernel may load as soon as the last CTA ends
}

// A tile's heads go through shared memory, `kStagedColumns` at a time.
template <int Fragments>
__device__ __forceinline__ void finish_heads(const Params& p, const Heads& heads, const WideTile& tile,
                                             uint32_t lines, const float4 (&sums)[Fragments], float lift) {
  static_assert(kStagedColumns == 2 * 16, "a thread takes one pair");
  constexpr int kStaged = kStagedColumns / 8;
  const int teams = tile.teams, line = line_bytes(teams), pair = threadIdx.x / 8 >> (teams - 1);
  const StagedSlice slice(p, heads, 8 * tile.first_block + (threadIdx.x & (8 * teams - 1)),
                          kBlockN * tile.first_block);
  const Columns columns(p, tile.column_block);
  const uint32_t own = lines + threadIdx.x % 4 * line + threadIdx.x / 4 * 16;
#pragma unroll 1
  for (int first = 0; columns.first + 8 * first < columns.end; first += kStaged) {
    HeadSlice::Row rows[2];
    slice.fetch_pair(rows, columns.first + 8 * first + 2 * pair, columns.end);
    ptx::sync_threads(128 * teams);
#pragma unroll
    for (int f = 0; f < Fragments; ++f) {
      ptx::store_shared_if(first == f / kStaged * kStaged, own + f % kStaged * 4 * line, sums[f]);
    }
    ptx::sync_threads(128 * teams);
    float4 values[2][2];
    slice.project(values, 1, lift, [&](int) { return lines + pair * line; });
    slice.finish(rows, values);
  }
}

}  // namespace jax_nvfp4
