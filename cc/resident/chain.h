// Chooses, for each operation of a chain, between kernels of its own and stages of the resident kernel. Pure
// host code. The choice never changes a bit.
#pragma once

#include <functional>

#include "resident/drafts.h"

namespace jax_nvfp4::resident {

// The two ways to run an operation.
struct Operation {
  std::function<void(Queue&)> launch;
  std::function<Drafts(const Gpu&)> draft = [](const Gpu&) { return Drafts{}; };
};

enum class Choice { kAuto, kResident, kSeparate };  // the second wherever it can, however slow that is

struct ChainOptions {
  Choice choice = Choice::kSeparate;
  Signals* signals = nullptr;  // scratch, for the other choices
};

void launch_chain(Queue& queue, const std::vector<Operation>& operations, const ChainOptions& options);

// Launches that are made from now on write there, in device memory. Null ends that.
void trace_into(Trace* trace);

}  // namespace jax_nvfp4::resident
