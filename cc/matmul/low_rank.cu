#include "device/pdl.cuh"
#include "formats/policies.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/low_rank.h"

namespace jax_nvfp4 {
namespace {

using Bf16 = Plain<bf16>;

constexpr int kMostInputs = 64, kMostSteps = kMostInputs / 16;
constexpr int kMostRows = 256;  // with more, the wide kernel's stores through TMA are quicker
constexpr int kTileM = 64, kThreads = 32 * kTilesPerBlock;

// A row of activations in shared memory is as long as one of a block's results, which take its place.
static_assert(kMostInputs == kBlockN);
constexpr int kRowPieces = 2 * kMostInputs / 16;  // of 16 bytes
constexpr int kRowBytes = 16 * (kRowPieces + 1);  // padded against bank conflicts

// A warp per weight tile, in a grid of (blocks, row tiles).
__global__ void __launch_bounds__(kThreads)
    low_rank_kernel(Pdl pdl, const __grid_constant__ MatmulParams p, int m) {
  __shared__ __align__(16) uint8_t tile_rows[kTileM * kRowBytes];
  const int lane = threadIdx.x % 32, tile = blockIdx.x * kTilesPerBlock + threadIdx.x / 32;
  const int first_row = blockIdx.y * kTileM, rows = min(kTileM, m - first_row);
  const uint32_t shared = ptx::shared_address(tile_rows);
  trigger_next_kernel(pdl);

  // While the kernel before still runs: the weights, which are stored step by step as fragments.
  const auto* const fragments =
      reinterpret_cast<const uint4*>(p.w.packed + int64_t{tile} * Bf16::Tile::kBytes);
  FragA weights[kMostSteps];
#pragma unroll
  for (int step = 0; step < kMostSteps; ++step) {
    assign(weights[step], 16 * step < p.k ? fragments[32 * step + lane] : uint4{});
  }
  const Epilogue epilogue = Epilogue::load(p, Bf16::kRescale, 0, tile * kTileN + lane_output());
  wait_for_previous_kernel();

  // A thread copies the same piece of several rows, on the way in and on the way out.
  const int column = threadIdx.x % kRowPieces * 8;
  const auto for_own_rows = [&](auto copy) {
#pragma unroll
    for (int i = 0; i < kTileM; i += kThreads / kRowPieces) {
      const int row = i + threadIdx.x / kRowPieces;
      if (row < rows) copy(int64_t{first_row + row}, shared + row * kRowBytes + 2 * column);
    }
  };

  // Inputs past the last must be zeros: NaN times a weight of zero is NaN.
  for_own_rows([&](int64_t row, uint32_t piece) {
    const uint16_t* from = static_cast<const uint16_t*>(p.x.data) + row * p.k + min(column, p.k - 8);
    ptx::cp_async(true, piece, from, column < p.k ? 16 : 0);
  });
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  __syncthreads();

  // Rows that do not exist repeat the last.
  FragC sums[kTileM / 8] = {};
#pragma unroll
  for (int f = 0; f < kTileM / 8; ++f) {
    const uint32_t own_row = shared + min(8 * f + lane % 8, rows - 1) * kRowBytes + lane / 8 * 16;
#pragma unroll
    for (int step = 0; step < kMostSteps; step += 2) {
      uint32_t x[4];
      ptx::ldmatrix(x, own_row + 32 * step);
      ptx::mma<bf16>(sums[f], weights[step], x[0], x[1]);
      ptx::mma<bf16>(sums[f], weights[step + 1], x[2], x[3]);
    }
  }
  __syncthreads();

  // The results go through shared memory, so that each store is a whole line.
  const uint32_t own_results =
      shared + lane_row() * kRowBytes + 2 * (threadIdx.x / 32 * kTileN + lane_output());
#pragma unroll
  for (int i = 0; i < kTileM / 4; ++i) {
    const FragC total = add(sums[i / 2], FragC{});  // the chunk's other steps would only make -0 into +0
    const float2 pair = epilogue.apply(sums_of_row(total, i % 2, false), Glu::kNone, nullptr);
    ptx::shared_as<uint32_t>(own_results + (i / 2 * 8 + i % 2) * kRowBytes) = round_to<bf16>(pair.x, pair.y);
  }
  __syncthreads();
  const int output = blockIdx.x * kBlockN + column;
  for_own_rows([&](int64_t row, uint32_t piece) {
    uint16_t* const to = static_cast<uint16_t*>(p.out.data) + row * p.n + output;
    if (output < p.n) *reinterpret_cast<uint4*>(to) = ptx::shared_as<uint4>(piece);
  });
  flush_writes(pdl);
}

}  // namespace

bool is_low_rank(const Product& product) {
  const MatmulParams& p = product.params;
  const bool is_bf16 = product.variant.policy == Policies::index_of<Bf16>() &&
                       product.variant.activation_terms == 1 && p.out.dtype == Dtype::kBf16;
  const bool stores_plain_pieces =
      !p.residual && !p.addend && p.glu == Glu::kNone && (uintptr_t(p.out.data) | 2 * p.n) % 16 == 0;
  return is_bf16 && stores_plain_pieces && p.k <= kMostInputs && product.rows <= kMostRows;
}

void multiply_low_rank(Queue& queue, const Product& product) {
  MatmulParams p = product.params;
  p.x = prepare_activations(queue, p, product.rows, product.scratch);
  queue.add("matmul_low_rank", low_rank_kernel,
            {.grid = dim3(ceil_div(p.n, kBlockN), ceil_div(product.rows, kTileM)), .block = dim3(kThreads)},
            p, product.rows);
}

}  // namespace jax_nvfp4
