// The expert kernel's ring of stages, and the producer warps that fill it. A stage is one chunk of a tile.
//
// A tile's rows lie anywhere in `x`, which TMA cannot gather, so they come by `cp.async`. For `wgmma` they
// are two halves of 64 inputs with the 128-byte swizzle, and for `ldmatrix` whole padded rows.
#pragma once

#include "device/pdl.cuh"
#include "device/ptx_hopper.cuh"
#include "device/wgmma.cuh"
#include "experts/plan.h"
#include "matmul/weights.cuh"

namespace jax_nvfp4::experts {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHopper = true;
#else
constexpr bool kHopper = false;
#endif

// Each warp has its own copy, which also keeps its place in the ring. A stage is:
//
//   rows | weights [strips] | `full` and `empty` mbarriers
template <int TileBytes, bool Wgmma>
struct Pipeline {
  static constexpr bool kWgmma = Wgmma;
  static constexpr int kBlockBytes = kTilesPerBlock * TileBytes;

  const Layout& layout;
  const uint32_t ring;  // the CTA's first byte
  uint32_t stage = ring, previous = ring, parity = 0;

  __device__ uint32_t full(uint32_t of) const { return of + layout.barriers_offset; }
  __device__ uint32_t empty(uint32_t of) const { return full(of) + 8; }
  __device__ uint32_t half_bytes() const { return Wgmma ? layout.weights_offset / 2 : kChunkRowBytes / 2; }

  // A consumer's cursor, for `multiply_segment`. Both halves come and go together.
  __device__ void wait(int half) const {
    if (half) return;
    ptx::mbarrier_wait(full(stage), parity);
    if constexpr (Wgmma) ptx::fence_proxy_async();  // for the rows
  }
  __device__ uint32_t weight_tile() const { return stage + layout.weights_offset + threadIdx.y * TileBytes; }
  __device__ uint32_t activations(int half) const {
    return ptx::descriptor_address(stage + half * half_bytes());
  }
  __device__ void release(int half) const {
    if (half == 0) ptx::mbarrier_arrive(empty(previous));
  }
  __device__ void advance() {
    previous = stage;
    stage += layout.stage_bytes;
    if (stage == ring + layout.ring_bytes) {
      stage = ring;
      parity ^= 1;
    }
  }
};

// A tile and its rows, in a form that lets the compiler keep all that follows from them in uniform registers.
struct Work {
  OutputTile tile;
  RowTile rows;

  __device__ __forceinline__ Work(const TileScheduler& scheduler, int item)
      : tile(scheduler.tile_of_listed_item(item)), rows(scheduler.listed[tile.row_tile]) {
    rows = {.first = ptx::uniform(rows.first),
            .end = ptx::uniform(rows.end),
            .weight = ptx::uniform(rows.weight),
            .shares_weight = bool(ptx::uniform(rows.shares_weight))};
  }
};

// One thread of the producer warps, which run ahead into the next tiles. A chunk takes them as long as it
// does the consumers unless its code is tight, so all that stays the same is worked out once and pinned.
template <class Pipeline, int Warps, int MostRows>
class Producer {
 public:
  // Each thread arrives when its copies have landed. With TMA, each warp also announces its strip's bytes.
  static constexpr int kArrivals = (32 + kHopper) * Warps;

  __device__ Producer(const Pipeline& pipeline, const MatmulParams& p, const Routing& routing,
                      const int* slots)
      : pipeline_(pipeline), p_(p), routing_(routing), slots_(slots) {}

  __device__ __forceinline__ void run(const TileScheduler& scheduler) {
    const Layout& layout = pipeline_.layout;
    bool is_first = true;
#pragma unroll 1
    for (int item = blockIdx.x; item < scheduler.items; item += gridDim.x) {
      const auto [tile, rows] = Work(scheduler, item);
      has_strip_ = warp_ < tile.strips;
      weights_ =
          block_address<kBlockBytes>(p_, NoHeads{}, rows.weight, tile.first_strip + warp_, layout.chunks);
      policy_ = ptx::cache_policy(/*once=*/!rows.shares_weight);

      // The first weights need not wait for the kernel that writes the activations.
      const int early_chunks = is_first ? min(layout.stages, layout.chunks) : 0;
#pragma unroll 1
      for (int i = 0; i < early_chunks; ++i) load_weights(pipeline_.ring + i * layout.stage_bytes);
      find_rows(rows);
      if (is_first) wait_for_previous_kernel();
      is_first = false;

#pragma unroll 1
      for (int chunk = 0; chunk < layout.chunks; ++chunk) {
        if (chunk >= early_chunks) {
          ptx::mbarrier_wait(pipeline_.empty(pipeline_.stage), pipeline_.parity ^ 1);
          load_weights(pipeline_.stage);
        }
        load_rows(rows.end - rows.first);
        ptx::cp_async_arrive(pipeline_.full(pipeline_.stage));
        pipeline_.advance();
      }
    }
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

 private:
  // Eight lanes copy half of a row's chunk at once. In each *turn*, the threads take so many adjacent rows.
  static constexpr int kTurnRows = 4 * Warps, kTurns = MostRows / kTurnRows;
  static constexpr int kTurnsAtOnce = 2;  // between branches
  static constexpr int kBlockBytes = Pipeline::kBlockBytes;
  static_assert(!Pipeline::kWgmma || kTurnRows % 8 == 0, "a thread's rows must all have the same swizzle");

  // The next chunk of this warp's strip.
  __device__ __forceinline__ void load_weights(uint32_t stage) {
    const uint32_t to = stage + pipeline_.layout.weights_offset + warp_ * kBlockBytes;
    const bool has_strip = Warps == 1 || has_strip_;
    if constexpr (kHopper) {
      if (ptx::elect_one()) {
        ptx::mbarrier_arrive_expect(pipeline_.full(stage), has_strip ? kBlockBytes : 0);
        if (has_strip) ptx::tma_load_bytes(to, weights_, kBlockBytes, pipeline_.full(stage), policy_);
      }
    } else if (has_strip) {
      const int own = 16 * threadIdx.x;
#pragma unroll
      for (int at = 0; at < kBlockBytes; at += 512) {
        ptx::cp_async(at + 512 <= kBlockBytes || at + own < kBlockBytes, to + own + at, weights_ + own + at);
      }
    }
    weights_ += kBlockBytes;
  }

  // Which rows of `x` this thread copies. Past the tile's end it repeats the last.
  __device__ __forceinline__ void find_rows(RowTile rows) {
    const int log_terms = p_.two_terms;
    const uint32_t own_row = 4 * warp_ + threadIdx.x / 8, piece = threadIdx.x % 8;
    const auto row_in = [&](int turn) { return min(rows.first + turn * kTurnRows + own_row, rows.end - 1); };
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (Warps == 1 && turn * kTurnRows >= rows.end - rows.first && turn % kTurnsAtOnce == 0) break;
      const int input = routing_.slots_per_input.quotient(slots_[row_in(turn) >> log_terms]);
      sources_[turn] = input << log_terms | row_in(turn) & log_terms;
    }
    rows_left_ = rows.end - rows.first - own_row;
    inputs_left_ = p_.k - 8 * piece;
    x_ = static_cast<const uint8_t*>(p_.x.data) + 16 * piece;
    in_stage_ = Pipeline::kWgmma ? own_row * 128 + (piece ^ own_row % 8) * 16
                                 : own_row * kPaddedRowBytes + piece * 16;
    ptx::pin(in_stage_);
  }

  // The next chunk of `count` rows. Those that do not exist keep stale bytes, which reach no other row's
  // sums. But the tail of K must be zeros: NaN times a weight of zero is NaN.
  __device__ __forceinline__ void load_rows(int count) {
    constexpr int kTurnBytes = kTurnRows * (Pipeline::kWgmma ? 128 : kPaddedRowBytes);
    const int bytes[] = {inputs_left_ > 0 ? 16 : 0, inputs_left_ > kChunkK / 2 ? 16 : 0};
    const uint32_t to[] = {pipeline_.stage + in_stage_, pipeline_.stage + in_stage_ + pipeline_.half_bytes()};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn > 0 && turn % kTurnsAtOnce == 0 && turn * kTurnRows >= count) break;
      const uint8_t* const from = x_ + uint64_t{sources_[turn]} * uint32_t(2 * p_.k);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool exists = turn * kTurnRows < rows_left_;
        const uint8_t* const source = from + half * kChunkRowBytes / 2;
        if constexpr (Warps ==
                      1) {  // an SM's small CTAs tend to want the same rows, so they share them in L1
          ptx::cp_async_cached(exists, to[half] + turn * kTurnBytes, source, bytes[half]);
        } else {
          ptx::cp_async(exists, to[half] + turn * kTurnBytes, source, bytes[half]);
        }
      }
    }
    x_ += kChunkRowBytes;
    inputs_left_ -= kChunkK;
    ptx::pin_pointer(x_);
    ptx::pin(rows_left_);
  }

  Pipeline pipeline_;
  const MatmulParams& p_;
  const Routing& routing_;
  const int* const slots_;
  const int warp_ = Warps == 1 ? 0 : ptx::uniform(threadIdx.y % Warps);

  // Of the tile.
  bool has_strip_;
  const uint8_t *weights_, *x_;
  uint64_t policy_;
  uint32_t sources_[kTurns] = {}, in_stage_;
  int rows_left_, inputs_left_;
};

}  // namespace jax_nvfp4::experts
