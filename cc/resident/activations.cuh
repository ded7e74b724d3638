// A product's activations, from global memory to the workspace. Every CTA reads them all.
//
// They lie there row after row. Or there are two slabs that take turns, in which a row is [part][chunk].
#pragma once

#include "resident/batch.cuh"
#include "resident/polling.cuh"
#include "rowwise/norm.cuh"

namespace jax_nvfp4::resident {

// Starts the copies of one slab, or of everything. Half a warp takes a chunk.
__device__ __forceinline__ void copy_activations(const ProductStage& s, int slab) {
  const int k = s.p.k, rows = s.rows.value, slab_chunks = s.slab_chunks, row_bytes = s.row_bytes;
  const uint32_t first = workspace() + slab % 2 * s.slab_bytes() + lane() % 16 * 16;
#pragma unroll 1
  for (int at = 2 * threadIdx.y + lane() / 16; at < row_bytes / kChunkRowBytes; at += 2 * kConsumers) {
    const int part = slab_chunks ? small_quotient(at, slab_chunks) : 0;
    const int input =
        (at + s.part_chunks.first(part) + (slab - part) * slab_chunks) * kChunkK + lane() % 16 * 8;
    const int bytes = input < k ? 16 : 0;  // the tail must be zeros: NaN times a weight of zero is NaN
    const uint16_t* from = static_cast<const uint16_t*>(s.p.x.data) + min(input, k - 8);
    uint32_t to = first + at * kChunkRowBytes;
#pragma unroll 1
    for (int row = 0; row < rows; ++row, from += k, to += row_bytes) ptx::cp_async(true, to, from, bytes);
  }
  ptx::cp_async_commit();
}

// All of them, by polling.
template <int Copies>
__device__ __forceinline__ void poll_activations(const Stage& stage) {
  const ProductStage& s = stage.product;
  const int k = s.p.k, rows = s.rows.value, row_pieces = s.row_bytes / 16 - 1;
  const auto* const x = static_cast<const uint16_t*>(s.p.x.data);
  int row[Copies], input[Copies];
#pragma unroll
  for (int i = 0; i < Copies; ++i) {
    const int piece = 32 * threadIdx.y + lane() + i * kConsumerThreads;
    row[i] = small_quotient(piece, row_pieces);
    input[i] = 8 * (piece - row[i] * row_pieces);
  }
  const uint32_t to = workspace() + 16 * (32 * threadIdx.y + lane());
  uint4 values[Copies] = {};
  Team<kConsumerThreads>(stage).read_operands([&](PollingReader& reader) {
#pragma unroll
    for (int i = 0; i < Copies; ++i) {
      if (row[i] < rows && input[i] < k) values[i] = ptx::load_relaxed<uint4>(x + (row[i] * k + input[i]));
    }
#pragma unroll
    for (const uint4& eight : values) reader.check_halves(eight);
  });
#pragma unroll
  for (int i = 0; i < Copies; ++i) {
    if (row[i] < rows) ptx::shared_as<uint4>(to + 16 * (i * kConsumerThreads + row[i])) = values[i];
  }
}

// The same through the norm. The rows share out the warps, and any that are left over have an empty row.
template <int Held, bool IsFloat32>
__device__ __forceinline__ void normalize_activations(const Stage& stage) {
  const ProductStage& s = stage.product;
  const int rows = s.rows.value, warps = small_quotient(kConsumers, rows);
  const int in_row = small_quotient(threadIdx.y, rows), row = threadIdx.y - in_row * rows;
  const int k = in_row < warps ? s.p.k : 0, padded = round_up(uint32_t(k), kChunkK);
  const uint32_t first = workspace() + row * s.row_bytes;
  const auto destination = [&](int feature) {
    return feature < padded ? &ptx::shared_as<uint4>(first + 2 * feature) : nullptr;
  };
  const Floats x = {s.p.x.data, IsFloat32 ? Dtype::kF32 : s.p.x.dtype};
  normalize_row<Held, /*HoldsAll=*/true>(
      x.from(row * k), s.p.norm, k, control().piece_sums + row * Held * warps, in_row, warps, destination,
      Team<kConsumerThreads>(stage), [] { sync_consumers(); });
}

template <int Held, bool IsFloat32>
static __device__ __noinline__ void normalize_apart(int index) {
  normalize_activations<Held, IsFloat32>(stage_at(index));
}

// One row of a residual stream is the norm that matters most. The others need so many registers that they
// come before the products' own code.
constexpr bool has_long_norm(const ProductStage& s) {
  return s.held_pieces > (s.p.x.dtype == Dtype::kF32 ? 1 : 0);
}

__device__ __forceinline__ void run_long_norm(int index) {
  const ProductStage& s = stage_at(index).product;
  if (s.p.x.dtype != Dtype::kF32) return normalize_apart<kMostHeldPieces, false>(index);
  s.held_pieces == 2 ? normalize_apart<2, true>(index) : normalize_apart<kMostHeldPieces, true>(index);
}

// Any other activations. Afterwards the consumers must wait for their copies, and sync.
__device__ __forceinline__ void load_activations(int index) {
  const Stage& stage = stage_at(index);
  const ProductStage& s = stage.product;
  const int pieces = s.pieces();
  const bool polls = stage.polled != kNoStage;
  if (s.held_pieces) return normalize_activations<1, true>(stage);
  if (polls)
    return pieces <= kConsumerThreads ? poll_activations<1>(stage)
                                      : poll_activations<kMostPolledCopies>(stage);
  wait_until_done(stage.before_operands);
  copy_activations(s, 0);
}

}  // namespace jax_nvfp4::resident
