#include "matmul/cost.h"
namespace jax_nvfp4 {
double multistage_nanoseconds(const Problem& problem, const Plan& plan, const Gpu& gpu) { return 1; }
}  // namespace jax_nvfp4
