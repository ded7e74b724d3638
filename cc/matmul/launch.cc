// Turns a plan into launches.
#include "matmul/cost.h"
#include "matmul/hopper/warpgroup_plan.h"
#include "matmul/hopper/wide_plan.h"
#include "matmul/matmul.h"
#include "matmul/portable/multistage_plan.h"
#include "matmul/portable/warp_plan.h"
#include "rowwise/terms.h"

namespace jax_nvfp4 {
namespace {

// TMA stores whole boxes of 16-bit results, whose rows and those of the residual are aligned to 16 bytes. A
// box would overrun a listed tile, into another's rows.
bool tma_can_store(const Product& product) {
  const MatmulParams& p = product.params;
  if (product.variant.activation_terms > 1 || product.heads || product.listed_row_tiles) return false;
  if (product.variant.traits.scales_sums()) return false;    // its kernels have no registers for that path
  if (p.addend || p.glu == Glu::kClampedSilu) return false;  // too rare in dense layers for code of their own
  const uintptr_t bytes = uintptr_t(p.out.data) | uintptr_t(p.residual) | 2 * results_of(p.n, p.glu);
  return p.out.dtype == normalized_dtype(p.x.dtype) && bytes % 16 == 0;
}

// A box of activations is half a chunk long, which is all that the swizzle spans.
CUtensorMap map_activations(const Queue& queue, const MatmulParams& p, int m, int box_rows) {
  return queue.encode({.data = p.x.data, .rows = m, .length = p.k, .box_rows = box_rows, .box_length = 64});
}

wide::TensorMaps map_wide(const Queue& queue, const MatmulParams& p, const TileScheduler& scheduler,
                          bool tma_stores) {
  const auto map_results = [&](const void* data) {
    return queue.encode({.data = data,
                         .rows = scheduler.m,
                         .length = results_of(p.n, p.glu),
                         .box_rows = scheduler.rows_per_tile,
                         .box_length = results_of(kBlockN, p.glu)});
  };
  wide::TensorMaps maps = {
      .x = map_activations(queue, p, scheduler.m, scheduler.rows_per_tile / scheduler.cluster_n)};
  if (tma_stores) maps.out = map_results(p.out.data);
  if (tma_stores && p.residual) maps.residual = map_results(p.residual);
  return maps;
}

}  // namespace

Floats prepare_activations(Queue& queue, const MatmulParams& p, int rows, const Scratch& scratch) {
  Floats x = p.x;
  if (p.norm.gain && p.source != ActivationSource::kNormalized) {
    x = {scratch.normalized, normalized_dtype(x.dtype)};
    rms_norm(queue, rows, {.x = p.x, .norm = p.norm, .out = x, .k = p.k});
  }
  if (p.two_terms && p.source != ActivationSource::kSplitIntoTerms) {
    split_terms(queue, rows, {.x = x, .out = scratch.terms, .k = p.k});
    x = {scratch.terms, Dtype::kBf16};
  }
  return x;
}

Problem problem_of(const Queue& queue, const Product& product) {
  const MatmulParams& p = product.params;
  return {.m = product.rows * product.variant.activation_terms,
          .n = p.n,
          .k = p.k,
          .format = product.variant.traits,
          .two_terms = product.variant.activation_terms == 2,
          // After another of our kernels, a launch for the norm costs less than the norm inside, because the
          // weights arrive meanwhile.
          .may_normalize = p.norm.gain && !queue.next_starts_early(),
          .tma_stores = tma_can_store(product),
          .head_dim = product.heads ? product.heads->head_dim : 0,
          .listed_row_tiles = product.listed_row_tiles};
}

void launch_plan(Queue& queue, const Product& product, const Plan& plan) {
  const Problem problem = problem_of(queue, product);
  const std::string name = std::string("matmul_") + kKernelNames[static_cast<int>(plan.kernel)];
  const void* const kernel = product.variant.kernel(plan, product.heads);
  if (!kernel) throw CudaError(cudaErrorInvalidDeviceFunction);

  MatmulParams p = product.params;
  p.two_terms = problem.two_terms;
  p.stores_pairs = p.glu == Glu::kNone && p.n % 2 == 0;
  p.source = activation_source(problem, plan);
  p.x = prepare_activations(queue, p, product.rows, product.scratch);

  const TileScheduler scheduler = make_scheduler(problem, plan, queue.gpu, product.listed);
  LaunchShape shape = {.grid = dim3(plan.clusters_n * plan.cluster(), scheduler.row_tiles),
                       .block = dim3(threads(plan)),
                       .shared_bytes = shared_bytes(problem, plan),
                       .cluster = plan.cluster()};
  const auto add_with_heads = [&](const auto& layout, const auto& maps) {
    if (product.heads) {
      queue.add(name, kernel, shape, p, scheduler, layout, maps, *product.heads);
    } else {
      queue.add(name, kernel, shape, p, scheduler, layout, maps, NoHeads{});
    }
  };

  if (plan.kernel == Kernel::kWarp) {
    shape.block = dim3(32, plan.consumers_k, plan.consumers_n);
    queue.add(name, kernel, shape, p, scheduler, warp::make_layout(problem, plan));
  } else if (plan.kernel == Kernel::kMultistage) {
    shape.grid = dim3(count_tiles(problem, plan) * plan.cluster());
    shape.block = dim3(32, threads(plan) / 32 / plan.consumers_k, plan.consumers_k);
    queue.add(name, kernel, shape, p, scheduler, multistage::make_layout(problem, plan));
  } else if (plan.kernel == Kernel::kWide) {
    shape.grid = dim3(std::min(scheduler.items, queue.gpu.sms / plan.cluster() * plan.cluster()));
    add_with_heads(wide::make_layout(problem, plan), map_wide(queue, p, scheduler, problem.tma_stores));
  } else {
    if (queue.next_starts_early()) {
      // Its CTAs would crowd onto the SMs that fall idle first. So each asks for enough shared memory that an
      // SM can take no more than its share of them.
      const int enough = queue.gpu.shared_bytes / (ctas_per_sm(problem, plan, queue.gpu) + 1);
      shape.shared_bytes = std::max(shape.shared_bytes, enough);
    }
    CUtensorMap x = {};
    if (p.source == ActivationSource::kCopied)
      x = map_activations(queue, p, problem.m, scheduler.rows_per_tile);
    add_with_heads(warpgroup::make_layout(problem, plan), x);
  }
}

}  // namespace jax_nvfp4
