// Which tiles a CTA takes, and how its producers set each one up for the consumers.
#pragma once

#include "attention/hopper/tiling.cuh"

namespace jax_nvfp4::hopper_prefill {

// Late queries have the most to do, so their tiles go first. The CTAs take a tile each in every *turn*, and
// reverse their order from one turn to the next, which evens out their work.
struct Schedule {
  Divisor sequence_heads;  // the KV heads of all sequences
  int tiles;

  __device__ int index(uint32_t turn) const {
    return turn * gridDim.x + (turn % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }
  __device__ bool has(uint32_t turn) const { return index(turn) < tiles; }

  __device__ Rows rows(const AttentionParams& p, uint32_t turn, int tile_rows) const {
    const int first = sequence_heads.quotient(tiles - 1 - index(turn)) * tile_rows;
    return Rows(p, sequence_heads.remainder(index(turn)), first, tile_rows);
  }
};

// By all the producers' threads, a row each. Rows that do not exist repeat the last one, so that they call
// for no mask.
template <class T>
__device__ __forceinline__ void set_up_tile(const Rows& rows, uint32_t turn, Memory<T>& memory) {
  const AttentionParams& p = rows.p;
  const int row = threadIdx.x % 128, existing = min(row, rows.count - 1);
  const int position = p.positions[rows.query(existing)];
  const float v_scale = *p.v_scale;

  // The consumers will want the queries as soon as they have finished the tile before.
  const int bytes = T::kHeadDim * bytes_of(p.q.dtype);
  const uint8_t* query = static_cast<const uint8_t*>(p.q.data) + rows.head(existing) * bytes;
  if (turn > 0 && row < rows.count) {
#pragma unroll 1
    for (int at = 0; at < bytes; at += 64) ptx::prefetch_l2(query + at);
  }

  memory.tile_ring.wait_for_room(turn);
  if (row < T::kRows) {
    memory.tile(turn).positions[row] = position;
    memory.tile(turn).spoiled[row] = false;
  }
  if (row == 0) memory.tile(turn).v_scale = v_scale;
  ptx::mbarrier_arrive(memory.tile_ring.full_barrier(turn));
}

// Waits until the tile is set up, and returns its steps. The CTA has taken `steps_before` in earlier tiles.
template <class T>
__device__ __forceinline__ Steps<T> wait_for_tile(const AttentionParams& p, uint32_t turn,
                                                  uint32_t steps_before, Memory<T>& memory) {
  memory.tile_ring.wait_until_full(turn);
  const Tile<T>& tile = memory.tile(turn);
  Range any = tile.seen(p, threadIdx.x % 32), all = any;
#pragma unroll
  for (int first = 32; first < T::kRows; first += 32) {
    const Range one = tile.seen(p, first + threadIdx.x % 32);
    any = {.first = min(any.first, one.first), .last = max(any.last, one.last)};
    all = {.first = max(all.first, one.first), .last = min(all.last, one.last)};
  }
  return {.wanted = seen_by_any({any, any}), .unmasked = seen_by_all({all, all}), .before = steps_before};
}

}  // namespace jax_nvfp4::hopper_prefill
