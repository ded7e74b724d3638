// `expert_matmul`: each token times the few weights of a stack that it chose.
//
// A *slot* is one of a token's choices, and has one row of results. It is *routed* if its id names an expert.
// A call is up to four launches:
//
//   split_terms      as for a dense product
//   group_slots      sorts the slots by expert (`groups.cuh`). With few, the next kernel does that.
//   expert_groups    a grouped GEMM, which gathers its rows and scatters its results (`kernel.cuh`)
//   combine_slots    with gates or a residual, adds up each token's slots in their order
//
// For a single token, `expert_slots` (`slot_kernel.cuh`) stands in for the last three, and gives the same
// bits.
#pragma once

#include "experts/plan.h"
#include "matmul/matmul.h"

namespace jax_nvfp4::experts {

constexpr int kMostExperts = 1 << 14;  // shared memory holds a count for each
constexpr int kMostSlots = 1 << 28;

// The 32-bit words of scratch that `group_slots` needs. No row tile is empty, so there are at most `slots`.
template <class Int>
constexpr Int group_words(Int slots) {
  return 5 * slots + 1;
}

struct Call {
  MatmulParams params;  // `out` and `residual` have a row for each slot; or with gates, for each token
  Routing routing;
  int top_k;
  Floats gates;     // [slots], or absent
  void* terms;      // as in `Scratch`
  int32_t* groups;  // [group_words(slots)]
  float* products;  // [slots, results], with gates or a residual
};

void expert_matmul(Queue& queue, const Format& format, const Call& call);

// Single launches.

struct GroupParams {
  Routing routing;
  Groups groups;
  int tile_rows, terms;
};

void group_slots(Queue& queue, const GroupParams& p);

struct CombineParams {
  const float* products;  // [tokens, top_k, length]. Only routed slots' rows are read.
  const int32_t* ids;     // [tokens, top_k]
  Floats gates;           // the same; or absent, for ones
  Floats residual, out;   // [tokens, length]
  int top_k, length, experts;
};

// A call's, but for `products`. Without gates or a residual there is nothing to combine, and it has no `out`.
CombineParams combination(const Call& call);

void combine_slots(Queue& queue, int tokens, const CombineParams& p);

}  // namespace jax_nvfp4::experts
