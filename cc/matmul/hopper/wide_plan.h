// The wide kernel's sizes and plans: what the host and `wide_kernel.cuh` agree on.
#pragma once

#include "device/tensor_map.h"
#include "matmul/hopper/sizes.h"
#include "matmul/plan.h"

namespace jax_nvfp4::wide {

constexpr int kConsumers = 2;
constexpr int kThreads = 128 * (kConsumers + 1);  // and the producer's warpgroup
constexpr int kMaxStages = kMaxBarrierPairs / 2;  // each half of a stage has its own pair
constexpr int kMostRowsWithTotal = 192;           // beyond it, there are no registers for a running total
constexpr int kHeadRowsAtOnce = 32;               // that go through shared memory to `fused_qkv`'s epilogue

// A plan, as the kernel reads it.
struct Layout {
  Partition segment_chunks;
  int segments;
  int chunks;  // of all of K
  int stages;
  int cluster_k;
  int reduction_bytes;
  bool tma_stores;
};

// Their boxes are 64 inputs, or one consumer's results, by a tile's rows. The last two serve `tma_stores`.
struct TensorMaps {
  CUtensorMap x, out, residual;
};

Layout make_layout(const Problem& problem, const Plan& plan);
int shared_bytes(const Problem& problem, const Plan& plan);

// How many of the last tiles are cut in two, because their halves too fit into one wave.
int halved_tiles(const Problem& problem, const Plan& plan, const Gpu& gpu);

std::vector<Plan> plans(const Problem& problem, const Gpu& gpu, int segments);

}  // namespace jax_nvfp4::wide
