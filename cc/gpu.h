// What launch plans know of a GPU.
#pragma once

namespace jax_nvfp4 {

struct Gpu {
  int sms;
  int shared_bytes;  // the most that one CTA may have
  bool wgmma;        // whether the code that runs on it is sm_90a's
  bool dependent_launch;
};

}  // namespace jax_nvfp4
