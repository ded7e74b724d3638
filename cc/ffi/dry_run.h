// A handler for XLA's CPU backend, which runs the steps and the planners as the real one does, and records
// the launches in place of making them. With it, tests check the buffers' wiring without a GPU.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "resident/program.h"
#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxNvfp4DryRun);

namespace jax_nvfp4::dry_run {

struct RecordedBuffer {
  int64_t bytes;
  std::string head;  // an operand's first bytes
  int stamp = 0;     // the byte that a result was filled with, by which a later call's operand is known
  std::optional<int> alias;  // the operand that a result overwrites
};

// A kernel's pointers by name, each as (the buffer's index or -1, the offset in bytes).
using Pointers = std::map<std::string, std::pair<int, int64_t>>;

struct RecordedLaunch {
  std::string kernel;
  LaunchShape shape;
  Pdl pdl;
  Pointers reads_early, reads, writes;  // the first may be read before `wait_for_previous_kernel`
  std::vector<resident::Stage> stages;  // of the resident kernel, in place of those
};

struct RecordedCall {
  int operands;
  std::vector<RecordedBuffer> buffers;  // the operands, and then the results
  std::vector<RecordedLaunch> launches;
};

// Sets the GPU to plan for, and clears the log.
void start(const Gpu& gpu);

std::vector<RecordedCall> log();

}  // namespace jax_nvfp4::dry_run
