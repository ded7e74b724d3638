// A model of the `wgmma` kernels' time, by which plans are ranked. Pure host code.
#pragma once

#include <cmath>
#include <initializer_list>

#include "plan.h"

namespace jax_nvfp4 {

constexpr double kSplitLaunch = 329;  // of the kernel that makes two terms of the activations

// How many of the warpgroup kernel's CTAs the busiest SM gets.
int64_t ctas_per_sm(const Problem& problem, const Plan& plan, const Gpu& gpu);

double warpgroup_nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu);
double wide_nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu);

inline double nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  return (plan.kernel == Kernel::kWide ? wide_nanoseconds : warpgroup_nanoseconds)(problem, plan, gpu);
}

// Close to the largest, but a second limit that comes near it does slow a kernel down.
inline double slowest(std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times) sum += (time * time) * (time * time) * (time * time) * (time * time);
  return std::sqrt(std::sqrt(std::sqrt(sum)));
}

}  // namespace jax_nvfp4
