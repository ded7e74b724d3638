// A model of the `wgmma` kernels' time, by which plans are ranked. Pure host code.
#pragma once

#include "plan.h"

namespace jax_nvfp4 {

// How many of a plan's CTAs the busiest SM gets.
int64_t ctas_per_sm(const Problem& problem, const Plan& plan, const Gpu& gpu);

double nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu);

}  // namespace jax_nvfp4
