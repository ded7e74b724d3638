// Turns a call into launches.
#include "experts/experts.h"

#include "matmul/float32.h"
#include "rowwise/terms.h"

namespace jax_nvfp4::experts {
namespace {

// The launch before, if it is an expert kernel with the same ids, as an MLP's first product is for its
// second. Such a kernel lets the next one start only once its own wait is over, so its ids and groups are
// then complete.
const Launch* previous_with_same_ids(const Queue& queue, const Routing& routing) {
  if (queue.launches().empty() || !queue.launches().back().name.starts_with("expert_")) return nullptr;
  const Routing& other = *queue.launches().back().argument<Routing>();
  const bool same =
      other.ids == routing.ids && other.slots == routing.slots && other.experts == routing.experts;
  return same ? &queue.launches().back() : nullptr;
}

// The groups in global memory: those of the kernel before if they serve, or else new ones.
Groups find_groups(Queue& queue, const Call& call, int tile_rows, bool two_terms) {
  const Routing& routing = call.routing;
  const Launch* previous = previous_with_same_ids(queue, routing);
  if (previous && previous->argument<Groups>()) {
    const Groups groups = *previous->argument<Groups>();
    const bool same_tiles = previous->argument<Layout>()->tile_rows == tile_rows &&
                            previous->argument<MatmulParams>()->two_terms == two_terms;
    if (groups.tiles && same_tiles) return groups;
  }
  int* const slots = call.groups + sizeof(RowTile) / sizeof(int) * routing.slots;
  const Groups groups = {
      .tiles = reinterpret_cast<RowTile*>(call.groups), .slots = slots, .tile_count = slots + routing.slots};
  group_slots(queue, {.routing = routing, .groups = groups, .tile_rows = tile_rows, .terms = 1 + two_terms});
  return groups;
}

Floats split_into_terms(Queue& queue, const MatmulParams& p, int64_t rows, void* scratch) {
  const Floats terms = {scratch, Dtype::kBf16};
  for (int64_t row = 0; row < rows; row += kSlabRows) {
    split_terms(queue, std::min(rows - row, kSlabRows),
                {.x = p.x.from(row * p.k), .out = terms.from(2 * row * p.k).data, .k = p.k});
  }
  return terms;
}

Routing routing_for_next_launch(const Queue& queue, Routing routing) {
  routing.ids_are_ready = previous_with_same_ids(queue, routing);
  return routing;
}

void multiply_groups(Queue& queue, const Variant& variant, const Problem& problem, const MatmulParams& p,
                     const Call& call) {
  const Layout layout = choose_layout(problem, queue.gpu);
  const TileScheduler scheduler = make_scheduler(problem, layout);
  if (int64_t{layout.most_tiles} * scheduler.clusters_n > INT32_MAX / 2) {
    throw std::invalid_argument("expert_matmul: the result has too many tiles; pass fewer tokens at once");
  }
  const Groups groups =
      layout.groups_in_kernel ? Groups{} : find_groups(queue, call, layout.tile_rows, p.two_terms);
  queue.add(
      "expert_groups", variant.expert_kernel(layout.size),
      {.grid = dim3(layout.ctas), .block = dim3(32, warps(layout.size)), .shared_bytes = layout.shared_bytes},
      p, routing_for_next_launch(queue, call.routing), scheduler, layout, groups);
}

}  // namespace

CombineParams combination(const Call& call) {
  const MatmulParams& p = call.params;
  if (!call.products) return {};
  return {.ids = call.routing.ids,
          .gates = call.gates,
          .residual = {const_cast<void*>(p.residual), p.out.dtype},
          .out = p.out,
          .top_k = call.gates ? call.top_k : 1,
          .length = results_of(p.n, p.glu),
          .experts = call.routing.experts};
}

void expert_matmul(Queue& queue, const Format& format, const Call& call) {
  const Routing& routing = call.routing;
  if (routing.slots == 0) return;
  const Variant& variant = format.variant_for(call.params);
  CombineParams combine = combination(call);
  MatmulParams p = call.params;
  p.residual = nullptr;
  p.two_terms = variant.activation_terms == 2;
  p.stores_pairs = p.glu == Glu::kNone && p.n % 2 == 0;
  if (combine.out) p.out = {call.products, Dtype::kF32};
  if (p.two_terms)
    p.x = split_into_terms(queue, p, routing.slots / routing.slots_per_input.value, call.terms);

  const Problem problem = {.slots = routing.slots,
                           .experts = routing.experts,
                           .top_k = call.top_k,
                           .n = p.n,
                           .k = p.k,
                           .format = variant.traits,
                           .terms = variant.activation_terms,
                           .combined_slots = combine.top_k};
  if (variant.traits.is_float32()) {
    multiply_float32(queue, routing.slots, p, routing);
  } else if (const auto shape = plan_slots(problem, queue.gpu)) {
    return queue.add("expert_slots", variant.slot_kernel, *shape, p, routing_for_next_launch(queue, routing),
                     combine);
  } else {
    multiply_groups(queue, variant, problem, p, call);
  }

  combine.products = call.products;
  if (combine.out) combine_slots(queue, routing.slots / combine.top_k, combine);
}

}  // namespace jax_nvfp4::experts
