// A model of the matmul kernels' time, by which plans are ranked. Pure host code.
//
// Its constants are nanoseconds, fitted to the timings of `benchmarks/sweep.cu` on Hopper so as to rank
// plans rather than to predict them. Fitting them again changes no result.
#pragma once

#include <cmath>
#include <initializer_list>

#include "matmul/plan.h"

namespace jax_nvfp4 {

constexpr double kTermsLaunch = 329;  // of the kernel that splits the activations into terms

// How many of the warpgroup kernel's CTAs the busiest SM gets.
int64_t ctas_per_sm(const Problem& problem, const Plan& plan, const Gpu& gpu);

double warpgroup_nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu);
double wide_nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu);
double multistage_nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu);

// The warp kernel has no model, since a rule picks it.
inline double nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu) {
  if (plan.kernel == Kernel::kMultistage) return multistage_nanoseconds(problem, plan, gpu);
  return (plan.kernel == Kernel::kWide ? wide_nanoseconds : warpgroup_nanoseconds)(problem, plan, gpu);
}

// The time under several limits at once: their 8-norm. It is close to the largest, but a second limit that
// comes near it does slow a kernel down.
inline double slowest(std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times) sum += (time * time) * (time * time) * (time * time) * (time * time);
  return std::sqrt(std::sqrt(std::sqrt(sum)));
}

// A warpgroup's time over a chunk. Its decoding and its MMAs overlap, but only partly.
inline double chunk_time(double decode, double multiply) {
  return std::sqrt(decode * decode + multiply * multiply);
}

}  // namespace jax_nvfp4
