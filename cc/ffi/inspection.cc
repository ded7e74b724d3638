// What Python can learn of the kernels without a GPU: their plans, tiles and decoders, and a call's launches.
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "experts/experts.h"
#include "ffi/dry_run.h"
#include "ffi/module.h"
#include "gemv/e2m1.cuh"
#include "resident/chain.h"

namespace jax_nvfp4 {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

using RowList = std::vector<std::tuple<int, int, int>>;  // (first, end, weight)

// The keys of `gpu()`.
Gpu gpu_of(const nb::dict& gpu) {
  return {.sms = nb::cast<int>(gpu["sms"]),
          .shared_bytes = nb::cast<int>(gpu["shared_bytes"]),
          .wgmma = nb::cast<bool>(gpu["wgmma"]),
          .dependent_launch = nb::cast<bool>(gpu["dependent_launch"]),
          .max_cluster = nb::cast<int>(gpu["max_cluster"])};
}

// What the scheduler hands out, as (first row, end row, weight, first strip, strips): once for each CTA along
// N.
nb::list list_tiles(const Plan& plan, const TileScheduler& scheduler) {
  nb::list tiles;
  const auto add = [&](const OutputTile& tile) {
    if (scheduler.skips(tile)) return;
    const RowTile rows = scheduler.rows(tile.row_tile);
    tiles.append(nb::make_tuple(rows.first, rows.end, rows.weight, tile.first_strip, tile.strips));
  };
  if (plan.kernel == Kernel::kWide) {
    for (int item = 0; item < scheduler.items; item += plan.cluster_k) add(scheduler.tile_of_item(item));
    return tiles;
  }
  if (plan.kernel == Kernel::kMultistage) {
    for (int i = 0; i < plan.clusters_n * scheduler.row_tiles; ++i) add(scheduler.tile_in_order(i));
    return tiles;
  }
  for (int row_tile = 0; row_tile < scheduler.row_tiles; ++row_tile) {
    for (int i = 0; i < plan.clusters_n * plan.cluster_n; ++i) add(scheduler.tile_at(i, row_tile));
  }
  return tiles;
}

// The plan of a product, or None. With `tiles`, its tiles too.
nb::object describe_plan(std::string_view format, std::string_view dtype, int rows, int n, int k,
                         const nb::dict& gpu_fields, bool norm, int head_dim, bool tma_stores,
                         const RowList& listed_rows, bool tiles) {
  const Gpu gpu = gpu_of(gpu_fields);
  if (rows < 1 || n < 1 || k < 1 || gpu.sms < 1)
    throw std::invalid_argument("rows, n, k and sms must be positive");
  const Variant& variant = variant_named(format, dtype);
  if (variant.traits.is_float32() || (head_dim && !variant.fuses_heads)) return nb::none();
  std::vector<RowTile> listed;
  for (const auto& [first, end, weight] : listed_rows) listed.push_back({first, end, weight});

  // Only the types and the alignment of these arrays matter.
  const Floats anywhere = {.data = &listed, .dtype = Dtype::kBf16};
  const Heads heads = {.head_dim = head_dim};
  const Product product = {
      .variant = variant,
      .rows = rows,
      .params = {.x = anywhere,
                 .out = {.data = nullptr, .dtype = tma_stores ? Dtype::kBf16 : Dtype::kF32},
                 .n = n,
                 .k = k,
                 .norm = {.gain = norm ? anywhere : Floats{}}},
      .heads = head_dim ? &heads : nullptr,
      .listed = listed.empty() ? nullptr : listed.data(),
      .listed_row_tiles = int(listed.size())};
  const Problem problem = problem_of(Queue(gpu), product);
  const auto plan = choose_plan(problem, gpu, count_segments(n, k, variant.traits.tile_bytes));
  if (!plan) return nb::none();

  const TileScheduler scheduler = make_scheduler(problem, *plan, gpu, product.listed);
  nb::dict result;
  result["kernel"] = kKernelNames[static_cast<int>(plan->kernel)];
  result["built"] = variant.kernel(*plan, head_dim) != nullptr;
  result["segments"] = plan->segments;
  result["tile_m"] = plan->tile_m;
  result["consumers_n"] = plan->consumers_n;
  result["consumers_k"] = plan->consumers_k;
  result["cluster_n"] = plan->cluster_n;
  result["cluster_k"] = plan->cluster_k;
  result["clusters_n"] = plan->clusters_n;
  result["warp_tiles"] = plan->warp_tiles;
  result["total_in_registers"] = plan->total_in_registers;
  result["stages"] = plan->stages;
  result["sums_in_ring"] = plan->sums_in_ring;
  result["halved"] = scheduler.first_halved_item < scheduler.items;
  result["normalizes"] = activation_source(problem, *plan) == ActivationSource::kNormalized;
  result["threads"] = threads(*plan);
  result["shared_bytes"] = shared_bytes(problem, *plan);
  if (tiles) result["tiles"] = list_tiles(*plan, scheduler);
  return result;
}

nb::dict describe_expert_plan(std::string_view format, std::string_view dtype, int tokens, int top_k,
                              int stack, int n, int k, const nb::dict& gpu) {
  const Variant& variant = variant_named(format, dtype);
  if (std::min({tokens, top_k, stack, n, k}) < 1 || variant.traits.is_float32()) {
    throw std::invalid_argument("the sizes must be positive, and the format tiled");
  }
  const experts::Layout layout = experts::choose_layout({.slots = tokens * top_k,
                                                         .experts = stack,
                                                         .top_k = top_k,
                                                         .n = n,
                                                         .k = k,
                                                         .format = variant.traits,
                                                         .terms = variant.activation_terms},
                                                        gpu_of(gpu));
  nb::dict result;
  result["large"] = layout.size == experts::Size::kLarge;
  result["ctas"] = layout.ctas;
  result["tile_rows"] = layout.tile_rows;
  result["strips"] = layout.strips;
  result["stages"] = layout.stages;
  result["groups_in_kernel"] = layout.groups_in_kernel;
  result["shared_bytes"] = layout.shared_bytes;
  return result;
}

// Decodes `tiles`, [count, words], into `values`, [count, 16, 128].
void decode_tiles(std::string_view format, std::string_view dtype,
                  nb::ndarray<const uint32_t, nb::ndim<2>, nb::c_contig, nb::device::cpu> tiles,
                  nb::ndarray<float, nb::shape<-1, kTileN, kChunkK>, nb::c_contig, nb::device::cpu> values) {
  const Variant& variant = variant_named(format, dtype);
  if (!variant.decode || 4 * tiles.shape(1) != size_t(variant.traits.tile_bytes) ||
      tiles.shape(0) != values.shape(0)) {
    throw std::invalid_argument("the tiles do not fit the format or the values");
  }
  for (size_t i = 0; i < tiles.shape(0); ++i) variant.decode(&tiles(i, 0), &values(i, 0, 0));
}

nb::dict to_dict(const dry_run::RecordedBuffer& buffer) {
  nb::dict result;
  result["bytes"] = buffer.bytes;
  result["head"] = nb::bytes(buffer.head.data(), buffer.head.size());
  result["stamp"] = buffer.stamp;
  result["alias"] = buffer.alias;
  return result;
}

nb::dict to_dict(const resident::Stage& stage) {
  nb::dict result;
  result["kind"] = resident::kKindNames[static_cast<int>(stage.kind)];
  result["is_awaited"] = stage.is_awaited;
  result["before_fetch"] = stage.before_fetch;
  result["before_epilogue"] = stage.before_epilogue;
  result["before_operands"] = stage.before_operands;
  result["polled"] = stage.polled;
  result["blank_bytes"] = 4 * stage.blank_words;
  return result;
}

nb::dict to_dict(const dry_run::RecordedLaunch& launch) {
  const LaunchShape& shape = launch.shape;
  nb::dict result;
  result["kernel"] = launch.kernel;
  result["grid"] = nb::make_tuple(shape.grid.x, shape.grid.y, shape.grid.z);
  result["block"] = nb::make_tuple(shape.block.x, shape.block.y, shape.block.z);
  result["shared_bytes"] = shape.shared_bytes;
  result["cluster"] = shape.cluster;
  result["starts_early"] = launch.pdl.starts_early;
  result["triggers_next"] = launch.pdl.triggers_next;
  result["reads_early"] = launch.reads_early;
  result["reads"] = launch.reads;
  result["writes"] = launch.writes;
  nb::list stages;
  for (const resident::Stage& stage : launch.stages) stages.append(to_dict(stage));
  result["stages"] = stages;
  return result;
}

nb::list dry_run_log() {
  nb::list calls;
  for (const dry_run::RecordedCall& call : dry_run::log()) {
    nb::list buffers, launches;
    for (const auto& buffer : call.buffers) buffers.append(to_dict(buffer));
    for (const auto& launch : call.launches) launches.append(to_dict(launch));
    nb::dict result;
    result["operands"] = call.operands;
    result["buffers"] = buffers;
    result["launches"] = launches;
    calls.append(result);
  }
  return calls;
}

}  // namespace

void add_inspection(nb::module_& m) {
  m.def("plan", describe_plan, "format"_a, "dtype"_a, "rows"_a, "n"_a, "k"_a, "gpu"_a, "norm"_a = false,
        "head_dim"_a = 0, "tma_stores"_a = true, "listed_rows"_a = RowList{}, "tiles"_a = false);
  m.def("expert_plan", describe_expert_plan, "format"_a, "dtype"_a, "tokens"_a, "top_k"_a, "experts"_a, "n"_a,
        "k"_a, "gpu"_a);
  m.def(
      "limit_gpu",
      [](int sms, int shared_bytes, bool dependent_launch) {
        limit_gpu({.sms = sms, .shared_bytes = shared_bytes, .dependent_launch = dependent_launch});
      },
      "sms"_a, "shared_bytes"_a, "dependent_launch"_a);
  m.attr("TRACE_WORDS") = sizeof(resident::Trace) / sizeof(uint32_t);
  m.attr("STAGE_KINDS") =
      std::vector<std::string>(std::begin(resident::kKindNames), std::end(resident::kKindNames));
  m.def("trace_stages_into",
        [](uintptr_t address) { resident::trace_into(reinterpret_cast<resident::Trace*>(address)); });
  m.def("decode_tiles", decode_tiles, "format"_a, "dtype"_a, "tiles"_a, "values"_a.noconvert());
  m.def("e2m1_dot",
        [](uint64_t a, uint64_t b) { return VectorBlock(bit_cast<uint2>(b)).dot(bit_cast<uint2>(a)) / 4; });

  m.def("dry_run_handler", [] { return nb::capsule(reinterpret_cast<void*>(JaxNvfp4DryRun)); });
  m.def("dry_run_log", dry_run_log);
  m.def(
      "start_dry_run",
      [](int sms, int shared_bytes, bool wgmma, bool dependent_launch, int max_cluster) {
        dry_run::start({.sms = sms,
                        .shared_bytes = shared_bytes,
                        .wgmma = wgmma,
                        .dependent_launch = dependent_launch,
                        .max_cluster = max_cluster});
      },
      "sms"_a, "shared_bytes"_a, "wgmma"_a, "dependent_launch"_a, "max_cluster"_a);
}

}  // namespace jax_nvfp4
