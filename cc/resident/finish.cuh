// From the sums of a batch's units to its results.
//
// A thread takes one `FragC` of a group. The last warps come first, since they seldom have a unit: so they
// get the epilogue's operands while the others multiply. All consumers sync once, when the sums are there.
#pragma once

#include "matmul/store.cuh"
#include "resident/batch.cuh"

namespace jax_nvfp4::resident {

__device__ __forceinline__ FragC* unit_sums(int unit) {
  return reinterpret_cast<FragC*>(control().sums[unit]);
}

// The index, among the threads that finish, of this warp's first lane.
__device__ __forceinline__ int first_finisher() { return 32 * (kConsumers - 1 - threadIdx.y); }

// A group's parts are segments. The threads go through pairs of outputs, then groups, then pairs of rows.
static __device__ __noinline__ void finish_dense(int index, int batch_index) {
  const Stage& stage = stage_at(index);
  const ProductStage& s = stage.product;
  const MatmulParams p = s.p;
  const Batch batch = Batch::of(stage, batch_index);
  const int pair = lane() % kTilePairs, among_groups = (first_finisher() + lane()) / kTilePairs;
  const int row_pair = small_quotient(among_groups, batch.groups),
            group = among_groups - row_pair * batch.groups;
  const int output = (batch.first_group + group) * kTileN + 2 * pair, parts = s.parts;
  const uint32_t own_sums = ptx::shared_address(unit_sums(group) + 4 * pair + row_pair % 4);
  const Epilogue epilogue = Epilogue::load(p, s.rescale, 0, output);
  wait_until_done(stage.before_epilogue);
  const Destination<1> destination(p, output, 2 * row_pair, s.rows.value);
  sync_consumers();
  const FragC total[] = {add_segments(own_sums, batch.groups * kFragmentBytes, parts)};
  destination.store(p, epilogue, total);
}

// A group's parts are slots, as in `experts::slot_kernel`. The threads go through pairs of outputs, then
// units.
static __device__ __noinline__ void finish_slots(int index, int batch_index) {
  const Stage& stage = stage_at(index);
  const ProductStage& s = stage.product;
  const MatmulParams p = s.p;
  const Batch batch = Batch::of(stage, batch_index);
  const int pair = lane() % kTilePairs, own_unit = (first_finisher() + lane()) / kTilePairs;
  const Unit unit = batch.unit(own_unit);
  const int output = unit.tile * kTileN + 2 * pair, parts = s.parts;
  const experts::CombineParams combine = {.gates = s.gates, .experts = s.routing.experts};
  const bool combines = s.combines;
  FragC* const own_sums = unit_sums(own_unit) + 4 * pair;

  // The thread of a group's first part stores its results: two, or one of a GLU.
  const int results = unit.part == 0 && output < p.n ? min(results_of(2, p.glu), p.n - output) : 0;
  const int64_t at = int64_t{unit.row} * results_of(p.n, p.glu) + results_of(output, p.glu);
  const Floats residuals = Floats{const_cast<void*>(p.residual), p.out.dtype}.from(at), out = p.out.from(at);

  wait_until_done(stage.before_epilogue);
  const int id = batch.id_of(unit);
  const uint32_t gate = combine.gates && unit.chunks ? fetch_one(combine.gates, unit.slot) : 0;
  uint2 residual = {};
  if (residuals && results) residual = {fetch_one(residuals, 0), fetch_one(residuals, results - 1)};
  const Epilogue epilogue = Epilogue::load(p, s.rescale, batch.weight_of(id), output);
  sync_consumers();

  float2 values = epilogue.apply(sums_of_row(*own_sums, /*second=*/false, p.two_terms), p.glu, nullptr);
  if (!experts::is_routed(id, combine.experts))
    values = {experts::unrouted_result(id), experts::unrouted_result(id)};
  if (combines) {
    *own_sums = {experts::gated_term(combine, id, gate, values.x),
                 experts::gated_term(combine, id, gate, values.y)};
    ptx::sync_named(kSlotFinishers, kFinishersBarrier);
    FragC total = {};
#pragma unroll 8
    for (int part = 0; part < parts && results; ++part)
      total = add(total, own_sums[32 * batch.groups * part]);
    if (residuals) total = add(total, {widen_one(residual.x, out.dtype), widen_one(residual.y, out.dtype)});
    values = {total.x, total.y};
  }
  if (results > 0) store_one(out, 0, values.x);
  if (results > 1) store_one(out, 1, values.y);
}

}  // namespace jax_nvfp4::resident
