// Each operation as stages, before they are linked into a program. Pure host code.
#pragma once

#include <optional>
#include <vector>

#include "resident/program.h"

namespace jax_nvfp4::resident {

// A stage, with what it needs and touches. Constants are not listed.
struct Draft {
  Stage stage;
  int rows = 0;  // in the kinds that get slower with more
  int workspace_bytes = 0;
  int least_ring_bytes = 0;

  // What it reads, as in `Stage::before_fetch` and the two after it. Each points into an array, or is null.
  std::vector<const void*> fetches, epilogue_reads, reads;
  std::vector<const void*> polls;  // what it reads through `read_operands`

  struct Write {
    const void* first;
    int64_t bytes;
    bool has(const void* address) const { return uintptr_t(address) - uintptr_t(first) < uint64_t(bytes); }
  };
  std::vector<Write> writes;
};

// There are none if the resident kernel cannot do the operation, as with too many rows.
using Drafts = std::optional<std::vector<Draft>>;

// The arguments are those of the functions that launch the separate kernels.

Drafts draft_matmul(const Gpu& gpu, const Format& format, int64_t rows, const MatmulParams& p,
                    const Scratch& scratch);
Drafts draft_fused_qkv(const Gpu& gpu, const Format& format, int64_t rows, const MatmulParams& p,
                       const Heads& heads, int angles, const Scratch& scratch);
Drafts draft_heads(int64_t rows, const Projected& projected, const Heads& heads, int angles);
Drafts draft_attention(const AttentionParams& p);
Drafts draft_rms_norm(int64_t rows, const RmsNormParams& p);
Drafts draft_route(const RouteParams& p);
Drafts draft_expert_matmul(const Gpu& gpu, const Format& format, const experts::Call& call);
Drafts draft_delta_rule(const delta::Params& p);

// Makes a product's activations the norm of `x`, if it can apply that itself.
bool take_norm(ProductStage& product, Floats x, const Norm& norm);

}  // namespace jax_nvfp4::resident
