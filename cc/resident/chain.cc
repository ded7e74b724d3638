#include "resident/chain.h"

#include <atomic>

#include "resident/link.h"

namespace jax_nvfp4::resident {
namespace {

std::atomic<Trace*> current_trace = nullptr;

// The rules of `Choice::kAuto`, from timings on the H100 and the H200. Other GPUs have not been timed.

bool is_like_those(const Gpu& gpu) { return gpu.wgmma && gpu.sms >= 100 && gpu.shared_bytes >= 200 * 1024; }

// Every CTA reads and normalizes all the rows, which from four on costs more than the launches that it saves.
bool has_few_rows(const std::vector<Draft>& drafts) {
  return std::ranges::all_of(drafts, [](const Draft& draft) { return draft.rows <= 2; });
}

// A launch costs about 10 us, and a stage saves between a half and one.
bool is_long_enough(const std::vector<Draft>& run) { return run.size() >= 20; }

void launch_resident(Queue& queue, const std::vector<Draft>& drafts, const ChainOptions& options) {
  const auto program = std::make_unique<Program>();
  link(drafts, queue.gpu, *program);
  program->header.signals = options.signals;
  program->header.trace = current_trace;
  queue.add("resident", kernel_address(),
            {.grid = dim3(queue.gpu.sms),
             .block = dim3(32, kWarps),
             .shared_bytes = queue.gpu.shared_bytes,
             .cooperative = true},
            *program);
}

}  // namespace

void trace_into(Trace* trace) { current_trace = trace; }

void launch_chain(Queue& queue, const std::vector<Operation>& operations, const ChainOptions& options) {
  const bool is_auto = options.choice == Choice::kAuto;
  const bool may_be_resident = is_auto ? is_like_those(queue.gpu) : options.choice == Choice::kResident;
  for (size_t first = 0, end; first < operations.size(); first = end) {
    // The longest run of operations that fits one launch.
    std::vector<Draft> run;
    for (end = first; end < operations.size() && may_be_resident; ++end) {
      const Drafts own = operations[end].draft(queue.gpu);
      if (!own || (is_auto && !has_few_rows(*own))) break;
      run.insert(run.end(), own->begin(), own->end());
      if (fit_together(run, queue.gpu)) continue;
      run.resize(run.size() - own->size());
      break;
    }
    if (is_auto ? is_long_enough(run) : !run.empty()) {
      launch_resident(queue, run, options);
      continue;
    }
    end = std::max(end, first + 1);
    for (size_t i = first; i < end; ++i) operations[i].launch(queue);
  }
}

}  // namespace jax_nvfp4::resident
