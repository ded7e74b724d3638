#include "ffi/dry_run.h"

#include <cstring>
#include <mutex>

#include "attention/attention.h"
#include "delta/delta.h"
#include "experts/experts.h"
#include "ffi/call.h"
#include "gemv/gemv.h"
#include "matmul/hopper/wide_plan.h"
#include "rowwise/logsumexp.h"
#include "rowwise/route.h"
#include "rowwise/sample.h"
#include "rowwise/terms.h"

namespace jax_nvfp4::dry_run {
namespace {

namespace ffi = xla::ffi;

constexpr size_t kHeadBytes = 64;

struct State {
  std::mutex mutex;
  std::optional<Gpu> gpu;
  std::vector<RecordedCall> calls;
  int stamps = 0;
} state;

// Without a driver, a tensor map just holds its description.
CUtensorMap keep_description(const BoxedMatrix& matrix) {
  CUtensorMap map = {};
  std::memcpy(&map, &matrix, sizeof matrix);
  return map;
}

const void* mapped_data(const CUtensorMap& map) {
  BoxedMatrix matrix;
  std::memcpy(&matrix, &map, sizeof matrix);
  return matrix.data;
}

// Names the pointers among a launch's arguments, by when its kernel uses them.
class Wiring {
 public:
  Wiring(const std::vector<ffi::AnyBuffer>& buffers, RecordedLaunch& record)
      : buffers_(buffers), record_(record) {}

  void describe(const Launch& launch) {
    if (const auto* p = launch.argument<MatmulParams>()) describe_matmul(*p, launch);
    if (const auto* p = launch.argument<Heads>()) describe_heads(*p, launch.argument<Projected>());
    if (const auto* p = launch.argument<AttentionParams>()) describe_attention(*p);
    if (const auto* p = launch.argument<delta::Params>()) describe_delta(*p);
    if (const auto* p = launch.argument<resident::Program>()) {
      record_.stages.assign(p->stages, p->stages + p->header.stages);
    }
    describe_experts(launch);
    if (const auto* p = launch.argument<RmsNormParams>()) {
      reads_early({{"gain", p->norm.gain.data}, {"scale", p->scale.data}});
      reads({{"x", p->x.data}, {"residual", p->residual.data}});
      writes({{"out", p->out.data}});
    }
    if (const auto* p = launch.argument<RouteParams>()) {
      reads({{"logits", p->logits.data}});
      writes({{"ids", p->ids}, {"gates", p->gates}});
    }
    if (const auto* p = launch.argument<SampleParams>()) {
      reads({{"logits", p->logits.data}, {"seeds", p->seeds}, {"positions", p->positions}});
      reads({{"temperature", p->temperature}, {"top_k", p->top_k}, {"top_p", p->top_p}, {"min_p", p->min_p}});
      writes({{"tokens", p->tokens}});
    }
    if (const auto* p = launch.argument<SplitTermsParams>()) {
      reads({{"x", p->x.data}});
      writes({{"out", p->out}});
    }
    if (const auto* p = launch.argument<LogSumExpParams>()) {
      reads({{"x", p->x}});
      writes({{"out", p->out}});
    }
    if (const auto* p = launch.argument<GemvParams>()) {
      reads_early({{"scale", p->scale}});
      reads({{"a", p->a}, {"a_scales", p->a_scales}, {"b", p->b}, {"b_scales", p->b_scales}});
      writes({{"out", p->out.data}});
    }
  }

 private:
  using Named = std::initializer_list<std::pair<std::string, const void*>>;

  void describe_matmul(const MatmulParams& p, const Launch& launch) {
    const void* gain = p.source == ActivationSource::kNormalized ? p.norm.gain.data : nullptr;
    reads_early({{"packed", p.w.packed}, {"scale", p.w.scale}, {"bias", p.bias.data}, {"norm", gain}});
    reads({{"x", p.x.data}, {"residual", p.residual}, {"addend", p.addend.data}});
    writes({{"out", p.out.data}});

    // What goes through TMA is found by its tensor map, which therefore has the last word.
    if (const auto* x = launch.argument<CUtensorMap>()) reads({{"x", mapped_data(*x)}});
    if (const auto* maps = launch.argument<wide::TensorMaps>()) {
      reads({{"x", mapped_data(maps->x)}, {"residual", mapped_data(maps->residual)}});
      writes({{"out", mapped_data(maps->out)}});
    }
  }

  void describe_experts(const Launch& launch) {
    if (const auto* routing = launch.argument<Routing>()) {
      // Ready ids are read before the wait, but after that of the kernel before.
      reads({{routing->ids_are_ready ? "ready_ids" : "ids", routing->ids}});
    }
    if (const auto* groups = launch.argument<experts::Groups>()) reads({{"groups", groups->tiles}});
    if (const auto* p = launch.argument<experts::GroupParams>()) {
      reads({{"ids", p->routing.ids}});
      writes({{"groups", p->groups.tiles}});
    }
    if (const auto* p = launch.argument<experts::CombineParams>()) {
      reads({{"products", p->products},
             {"ids", p->products ? p->ids : nullptr},
             {"gates", p->gates.data},
             {"residual", p->residual.data}});
      writes({{"out", p->out.data}});
    }
  }

  void describe_heads(const Heads& heads, const Projected* projected) {
    reads_early({{"cos", heads.cos}, {"sin", heads.sin}, {"slots", heads.slots}});
    for (int i : {kQuery, kKey, kValue}) {
      const std::string name(1, "qkv"[i]);
      reads_early({{name + "_norm", heads.gain[i].data}, {name + "_scale", heads.divisor[i]}});
      writes({{name + "_out", heads.out[i].data}});
      if (projected) {
        reads({{name + "_projected", projected->values[i]}});
      } else {
        reads_early({{"w" + name + "_packed", heads.w[i].packed}, {"w" + name + "_scale", heads.w[i].scale}});
      }
    }
  }

  void describe_attention(const AttentionParams& p) {
    if (record_.kernel == "attention_spread_nan") {
      reads({{"out", p.out.data}});
      writes({{"out", p.out.data}});
      return;
    }
    const bool merges = record_.kernel == "attention_merge", finishes = merges || !p.partials;
    reads_early({{"positions", p.positions}});
    if (merges) {
      reads({{"partials", p.partials}});
    } else {
      reads_early({{"page_table", p.table}, {"k_scale", p.k_scale}, {"q_scale", p.q_scale}});
      reads({{"q", p.q.data}, {"k", p.k.data}, {"v", p.v.data}});
    }
    if (finishes) {
      reads_early({{"v_scale", p.v_scale}, {"sinks", p.sinks.data}});
      reads({{"gate", p.gate.data}});
      writes({{"out", p.out.data}});
    }
    if (merges ? p.slots > p.spans : !finishes)
      writes({{"partials", p.partials}});  // a merge may carry its total
  }

  void describe_delta(const delta::Params& p) {
    const bool is_decode = record_.kernel == "delta_decode";
    const auto is = [&](const char* kernel) { return record_.kernel == kernel; };
    reads_early({{"slots", p.slots}, {"starts", p.starts}, {"lengths", p.lengths}});
    if (is_decode || is("delta_mix")) {
      reads_early({{"conv", p.conv.data},
                   {"a_log", p.a_log.data},
                   {"dt_bias", p.dt_bias.data},
                   {"save_slots", p.save_slots}});
      reads(
          {{"qkv", p.qkv.first.data}, {"a", p.a.first.data}, {"b", p.b.first.data}, {"history", p.history}});
    }
    if (is_decode || is("delta_scan")) {
      reads({{"recurrent", p.recurrent}});
      writes({{"recurrent", p.recurrent}});
    }
    if (is_decode || is("delta_finish")) {
      reads_early({{"norm", p.norm.data}, {"save_slots", p.save_slots}});
      reads({{"qkv", p.qkv.first.data}, {"z", p.z.first.data}});
      writes({{"out", p.out.data}, {"history", p.history}});
    }
    if (is("delta_mix")) writes({{"mixed", p.mixed}, {"gates", p.gates}, {"carried", p.carried}});
    if (is("delta_scan")) {
      reads({{"mixed", p.mixed}, {"gates", p.gates}});
      writes({{"mixed", p.mixed}});
    }
    if (is("delta_finish")) reads({{"mixed", p.mixed}, {"carried", p.carried}});
  }

  void reads_early(Named pointers) { locate(pointers, record_.reads_early); }
  void reads(Named pointers) { locate(pointers, record_.reads); }
  void writes(Named pointers) { locate(pointers, record_.writes); }

  // In the first buffer that has it, which for one that is updated in place is the operand.
  void locate(Named pointers, Pointers& found) const {
    for (const auto& [name, pointer] : pointers) {
      if (!pointer) continue;
      found[name] = {-1, 0};
      for (int i = std::ssize(buffers_) - 1; i >= 0; --i) {
        const uintptr_t offset = uintptr_t(pointer) - uintptr_t(buffers_[i].untyped_data());
        if (offset < buffers_[i].size_bytes()) found[name] = {i, offset};
      }
    }
  }

  const std::vector<ffi::AnyBuffer>& buffers_;
  RecordedLaunch& record_;
};

// It also stamps the results.
std::vector<RecordedBuffer> record_buffers(const std::vector<ffi::AnyBuffer>& buffers, int operands) {
  std::vector<RecordedBuffer> records;
  for (const ffi::AnyBuffer& buffer : buffers) {
    RecordedBuffer record = {.bytes = int64_t(buffer.size_bytes())};
    char* const data = static_cast<char*>(buffer.untyped_data());
    if (std::ssize(records) < operands) {
      record.head = std::string(data, data + std::min(kHeadBytes, buffer.size_bytes()));
    } else {
      for (int i = 0; i < operands && record.bytes > 0 && !record.alias; ++i) {
        if (buffers[i].untyped_data() == data && buffers[i].size_bytes() > 0) record.alias = i;
      }
      if (!record.alias) {
        record.stamp = state.stamps++ % 255 + 1;
        std::fill_n(data, record.bytes, char(record.stamp));
      }
    }
    records.push_back(record);
  }
  return records;
}

ffi::Error handle(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes) {
  return guarded([&] {
    const std::lock_guard lock(state.mutex);
    if (!state.gpu) throw std::logic_error("the dry run has not been started");
    const std::vector<ffi::AnyBuffer> buffers = buffers_of(operands, results);
    Queue queue(*state.gpu, keep_description);
    const std::vector<Copy> copies = run_steps(attributes, buffers, queue);

    RecordedCall call = {.operands = int(operands.size()),
                         .buffers = record_buffers(buffers, operands.size())};
    for (const Copy& copy : copies) std::memcpy(copy.to, copy.from, copy.bytes);
    for (const Launch& launch : queue.launches()) {
      RecordedLaunch record = {
          .kernel = launch.name, .shape = launch.shape, .pdl = queue.pdl(call.launches.size())};
      Wiring(buffers, record).describe(launch);
      call.launches.push_back(record);
    }
    state.calls.push_back(call);
  });
}

}  // namespace

void start(const Gpu& gpu) {
  const std::lock_guard lock(state.mutex);
  state.gpu = gpu;
  state.calls.clear();
  state.stamps = 0;
}

std::vector<RecordedCall> log() {
  const std::lock_guard lock(state.mutex);
  return state.calls;
}

}  // namespace jax_nvfp4::dry_run

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxNvfp4DryRun, jax_nvfp4::dry_run::handle,
                              xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
