// From drafts to a program: who waits for whom, and where things lie in shared memory. Pure host code.
#pragma once

#include "resident/drafts.h"

namespace jax_nvfp4::resident {

// Whether the stages fit one launch.
bool fit_together(const std::vector<Draft>& drafts, const Gpu& gpu);

// The header's pointers are left to the caller.
void link(std::vector<Draft> drafts, const Gpu& gpu, Program& program);

}  // namespace jax_nvfp4::resident
