// Times the launch plans for some problems, to show how far `choose_plan` is from the best one.
//
// Reads lines of "format dtype n k rows [segments...] [mode]" and writes CSV. The mode is one of:
//
//   swiglu, residual   that epilogue
//   f32                float32 results
//   heads=D            `fused_qkv` with norms and RoPE, and with every head one of Q
//   listed             a grouped GEMM over a stack of weights, with its row tiles listed in device memory
//
// Plans with the same segments must agree bit for bit, and the first of them must agree with the host's
// decoder. A grouped GEMM must agree with a dense product for each group. With --check it times nothing and
// allocates nothing spare, which suits compute-sanitizer. With --chosen it runs only the chosen plan,
// and with --99kb it keeps to a GeForce's shared memory.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <map>
#include <set>
#include <sstream>

#include "matmul/cost.h"
#include "matmul/matmul.h"

using namespace jax_nvfp4;

namespace {

constexpr size_t kWorkingSet = 400e6;  // bytes of distinct weights, so that none is in L2
constexpr double kHopeless = 1.5;      // times the chosen plan's cost, beyond which a plan is not timed
constexpr int kStack = 3;              // weights of a grouped GEMM, which take turns
constexpr int kGroupRows = 37;

__host__ __device__ uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

// Without each byte's bit 6, no scale or weight is huge.
__host__ __device__ uint32_t weight_word(size_t i) { return mix(i) & 0xBFBFBFBF; }
__host__ __device__ float activation(size_t i) { return (int(mix(~i) % 509) - 254) / 128.0f; }

__global__ void fill_weights(uint32_t* words, size_t count) {
  const size_t i = blockIdx.x * size_t{blockDim.x} + threadIdx.x;
  if (i < count) words[i] = weight_word(i);
}

__global__ void fill_activations(void* x, Dtype dtype, size_t count) {
  const size_t i = blockIdx.x * size_t{blockDim.x} + threadIdx.x;
  if (i >= count) return;
  if (dtype == Dtype::kF32) static_cast<float*>(x)[i] = activation(i);
  if (dtype == Dtype::kF16) static_cast<__half*>(x)[i] = activation(i);
  if (dtype == Dtype::kBf16) static_cast<__nv_bfloat16*>(x)[i] = activation(i);
}

__global__ void add_hashes(const uint32_t* words, size_t count, uint32_t* hash) {
  uint32_t sum = 0;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    sum += mix(words[i] + mix(i));
  }
  atomicAdd(hash, sum);
}

template <class Element>
struct DeviceArray {
  Element* data = nullptr;

  explicit DeviceArray(size_t count) {
    check(count ? cudaMalloc(&data, count * sizeof(Element)) : cudaSuccess);
  }
  explicit DeviceArray(const std::vector<Element>& values) : DeviceArray(values.size()) {
    check(cudaMemcpy(data, values.data(), values.size() * sizeof(Element), cudaMemcpyDefault));
  }
  DeviceArray(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data); }
};

// Per call, as `calls` of them in a CUDA graph.
template <class Call>
float microseconds(cudaStream_t stream, int calls, Call call) {
  constexpr int kReplays = 3;
  cudaGraph_t graph;
  cudaGraphExec_t program;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int i = 0; i < calls; ++i) call(i);
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&program, graph));

  cudaEvent_t start, end;
  check(cudaEventCreate(&start));
  check(cudaEventCreate(&end));
  check(cudaGraphLaunch(program, stream));  // a warm-up
  check(cudaEventRecord(start, stream));
  for (int i = 0; i < kReplays; ++i) check(cudaGraphLaunch(program, stream));
  check(cudaEventRecord(end, stream));
  check(cudaEventSynchronize(end));
  float milliseconds;
  check(cudaEventElapsedTime(&milliseconds, start, end));
  for (cudaEvent_t event : {start, end}) check(cudaEventDestroy(event));
  check(cudaGraphExecDestroy(program));
  check(cudaGraphDestroy(graph));
  return 1e3f * milliseconds / (kReplays * calls);
}

// One line of the input.
struct Case {
  std::string format, dtype_name, mode;
  int n = 0, k = 0, rows = 0, head_dim = 0;
  std::set<int> segments;

  explicit Case(const std::string& line) {
    std::istringstream fields(line);
    fields >> format >> dtype_name >> n >> k >> rows;
    for (std::string word; fields >> word;) {
      if (std::isdigit(word[0])) {
        segments.insert(std::stoi(word));
      } else {
        mode = word;
      }
    }
    std::sscanf(mode.c_str(), "heads=%d", &head_dim);
    const std::set<std::string> dtypes = {"bf16", "f16", "f32"},
                                modes = {"", "swiglu", "residual", "f32", "listed"};
    if (n < 1 || k < 8 || k % 8 || rows < 1 || !dtypes.contains(dtype_name) ||
        !(head_dim || modes.contains(mode))) {
      throw std::invalid_argument("bad line: " + line);
    }
  }

  Dtype dtype() const {
    if (dtype_name == "f32") return Dtype::kF32;
    return dtype_name == "f16" ? Dtype::kF16 : Dtype::kBf16;
  }
};

struct Options {
  bool timed, only_chosen;
};

// A case's arrays on the GPU, and its plans' runs over them.
class Sweep {
 public:
  Sweep(const Case& c, Options options, cudaStream_t stream) : c_(c), options_(options), stream_(stream) {
    const auto fill = [&](void* data, Dtype dtype, size_t count) {
      if (data) fill_activations<<<ceil_div(count, 256), 256, 0, stream>>>(data, dtype, count);
    };
    fill(x_.data, c.dtype(), inputs_);
    fill(residual_.data, c.dtype(), outputs_);
    fill(head_floats_.data, Dtype::kF32, size_t(c.rows) * c.head_dim);
    const size_t words = copies_ * weight_bytes_ / 4;
    fill_weights<<<ceil_div(words, 256), 256, 0, stream>>>(reinterpret_cast<uint32_t*>(weights_.data), words);
  }

  // Returns the number of plans whose result was wrong.
  int run() {
    const Problem problem = problem_of(Queue(gpu_), product(0, tiles_for(8).size()));
    const Plan chosen =
        choose_plan(problem, gpu_, count_segments(c_.n, c_.k, variant_.traits.tile_bytes)).value();
    int wrong = !measure(problem, chosen, true);
    if (options_.only_chosen) return wrong;

    std::set<int> splits = c_.segments;
    splits.insert(chosen.segments);
    for (int segments : splits) {
      if (segments > problem.chunks()) continue;
      for (Kernel kernel : {Kernel::kWarp, Kernel::kMultistage, Kernel::kWarpgroup, Kernel::kWide}) {
        for (const Plan& plan : candidates(problem, gpu_, kernel, segments)) {
          if (!options_.timed || !is_hopeless(problem, plan, chosen)) wrong += !measure(problem, plan, false);
        }
      }
    }
    return wrong;
  }

 private:
  bool is_hopeless(const Problem& problem, const Plan& plan, const Plan& chosen) const {
    if (plan.kernel == Kernel::kWarp) return c_.rows > 16;
    return chosen.kernel != Kernel::kWarp &&
           nanoseconds(problem, plan, gpu_) > kHopeless * nanoseconds(problem, chosen, gpu_);
  }

  // With the `copy`th weight. A grouped GEMM's list is its caller's to set.
  Product product(int copy, int listed_row_tiles = 0) {
    const Weight w = {.packed = weights_.data + copy * weight_bytes_, .scale = scales_.data};
    const Floats out = {out_.data, c_.mode == "f32" ? Dtype::kF32 : c_.dtype()};
    heads_ = {.w = {w, w, w},
              .first_output = {0, c_.n, c_.n, c_.n},
              .out = {out},
              .gain = {{head_floats_.data, Dtype::kF32}},
              .cos = head_floats_.data,
              .sin = head_floats_.data + c_.rows * c_.head_dim / 2,
              .head_dim = c_.head_dim,
              .eps = 1,
              .inverse_head_dim = 1};
    return {.variant = variant_,
            .rows = c_.rows,
            .params = {.x = {x_.data, c_.dtype()},
                       .w = w,
                       .out = out,
                       .residual = residual_.data,
                       .n = c_.n,
                       .k = c_.k,
                       .glu = c_.mode == "swiglu" ? Glu::kSilu : Glu::kNone},
            .scratch = {.terms = terms_.data},
            .heads = c_.head_dim ? &heads_ : nullptr,
            .listed_row_tiles = listed_row_tiles};
  }

  // A grouped GEMM's list: each group's rows in tiles, and an empty entry after each group.
  std::vector<RowTile> tiles_for(int tile_m) const {
    std::vector<RowTile> tiles;
    const int terms = variant_.activation_terms;
    for (int group = 0; c_.mode == "listed" && group * kGroupRows < c_.rows; ++group) {
      const int end = terms * std::min((group + 1) * kGroupRows, c_.rows);
      for (int first = terms * group * kGroupRows; first < end; first += tile_m) {
        tiles.push_back({.first = first, .end = std::min(first + tile_m, end), .weight = group % kStack});
      }
      tiles.push_back({});
    }
    return tiles;
  }

  void launch(const Product& product, const Plan& plan) const {
    Queue queue(gpu_);
    launch_plan(queue, product, plan);
    queue.submit(stream_);
  }

  // Of what `write` leaves in the results, which start as NaN.
  template <class Write>
  uint32_t hash_of(Write write) const {
    check(cudaMemsetAsync(out_.data, 0xFF, 4 * outputs_, stream_));
    check(cudaMemsetAsync(hash_.data, 0, 4, stream_));
    write();
    add_hashes<<<1024, 256, 0, stream_>>>(out_.data, outputs_, hash_.data);
    uint32_t hash;
    check(cudaMemcpy(&hash, hash_.data, 4, cudaMemcpyDefault));
    return hash;
  }

  // What a grouped GEMM must give: a dense product for each group.
  void multiply_groups_apart(int segments) {
    for (int first = 0; first < c_.rows; first += kGroupRows) {
      const int weight = first / kGroupRows % kStack;
      Product one = product(weight);
      one.rows = std::min(kGroupRows, c_.rows - first);
      one.params.w.scale += weight;
      one.params.x = one.params.x.from(int64_t{first} * c_.k);
      one.params.out = one.params.out.from(int64_t{first} * c_.n);
      launch(one, choose_plan(problem_of(Queue(gpu_), one), gpu_, segments).value());
    }
  }

  // The relative L2 error of the last row's last weight tile, as a plain float32 product.
  double error_of(const Plan& plan) {
    Product plain = product(0);
    plain.params.out.dtype = Dtype::kF32;
    plain.params.residual = nullptr;
    plain.params.glu = Glu::kNone;
    launch(plain, plan);

    const int tile = (c_.n - 1) / kTileN, count = c_.n - tile * kTileN, chunks = ceil_div(c_.k, kChunkK);
    std::vector<uint32_t> words(variant_.traits.tile_bytes / 4);
    std::vector<float> values(kTileN * kChunkK), got(count);
    std::vector<double> sums(count);
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const size_t first = ((size_t(tile / 4) * chunks + chunk) * 4 + tile % 4) * words.size();
      for (size_t i = 0; i < words.size(); ++i) words[i] = weight_word(first + i);
      variant_.decode(words.data(), values.data());
      for (int i = 0; i < count * kChunkK; ++i) {
        const int input = chunk * kChunkK + i % kChunkK;
        if (input < c_.k) sums[i / kChunkK] += double{values[i]} * activation(inputs_ - c_.k + input);
      }
    }
    check(cudaMemcpy(got.data(), out_.data + outputs_ - count, 4 * count, cudaMemcpyDefault));
    double error = 0, norm = 0;
    for (int i = 0; i < count; ++i) {
      error += std::pow(got[i] - sums[i], 2);
      norm += sums[i] * sums[i];
    }
    return std::sqrt(error / norm);
  }

  // Prints a line of CSV, and returns whether the result was right.
  bool measure(const Problem& problem, const Plan& plan, bool is_chosen) {
    const std::vector<RowTile> tiles = tiles_for(plan.tile_m);
    const DeviceArray<RowTile> listed(tiles);
    const auto call = [&](int copy) {
      Product own = product(tiles.empty() ? copy : 0, tiles.size());
      own.listed = listed.data;
      launch(own, plan);
    };

    bool accurate = true;
    if (!hashes_.contains(plan.segments)) {
      if (!tiles.empty()) {
        hashes_[plan.segments] = hash_of([&] { multiply_groups_apart(plan.segments); });
      } else if (!c_.head_dim) {
        accurate = error_of(plan) < 1e-4;
      }
    }
    const uint32_t hash = hash_of([&] { call(0); });
    const bool right = accurate && hashes_.emplace(plan.segments, hash).first->second == hash;

    const int calls = std::max<int>(3, copies_ / ceil_div(c_.rows, 128));
    const float time = options_.timed ? microseconds(stream_, calls, call) : 0;
    std::printf("%s,%s,%d,%d,%d,%s,%s,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%08x,%.2f\n",
                c_.format.c_str(), c_.dtype_name.c_str(), c_.n, c_.k, c_.rows, c_.mode.c_str(),
                kKernelNames[static_cast<int>(plan.kernel)], plan.segments, plan.tile_m, plan.consumers_n,
                plan.consumers_k, plan.cluster_n, plan.cluster_k, plan.clusters_n, plan.stages,
                plan.makes_terms, plan.sums_in_ring, plan.warp_tiles, plan.total_in_registers,
                shared_bytes(problem, plan), is_chosen, right, hash, time);
    std::fflush(stdout);
    return right;
  }

  size_t count_copies() const {
    if (options_.timed) return std::max<size_t>(kStack, kWorkingSet / weight_bytes_);
    return c_.mode == "listed" ? kStack : 1;
  }

  const Case& c_;
  const Options options_;
  const cudaStream_t stream_;
  const Gpu gpu_ = current_gpu();
  const Variant& variant_ = find_format(c_.format).variant_for(c_.dtype());
  const size_t weight_bytes_ =
      size_t(ceil_div(c_.n, kBlockN)) * ceil_div(c_.k, kChunkK) * kTilesPerBlock * variant_.traits.tile_bytes;
  const size_t copies_ = count_copies();
  const size_t inputs_ = size_t(c_.rows) * c_.k, outputs_ = size_t(c_.rows) * c_.n;

  const DeviceArray<uint8_t> weights_{copies_ * weight_bytes_};
  const DeviceArray<float> scales_{std::vector<float>{1, 2, 0.5}};
  const DeviceArray<uint8_t> x_{inputs_ * bytes_of(c_.dtype())}, terms_{4 * inputs_};
  const DeviceArray<uint8_t> residual_{c_.mode == "residual" ? outputs_ * bytes_of(c_.dtype()) : 0};
  const DeviceArray<float> head_floats_{size_t(c_.rows) * c_.head_dim};  // the gains, and RoPE's angles
  const DeviceArray<uint32_t> out_{outputs_}, hash_{size_t{1}};
  Heads heads_;
  std::map<int, uint32_t> hashes_;  // by the number of segments
};

}  // namespace

int main(int argc, char** argv) try {
  std::set<std::string> flags(argv + 1, argv + argc);
  const Options options = {.timed = !flags.erase("--check"), .only_chosen = flags.erase("--chosen") > 0};
  if (flags.erase("--99kb")) limit_gpu({.sms = INT32_MAX, .shared_bytes = 101376, .dependent_launch = true});
  if (!flags.empty())
    throw std::invalid_argument("unknown flag " + *flags.begin() + "; use --check, --chosen or --99kb");
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  std::puts(
      "format,dtype,n,k,rows,mode,kernel,segments,tile_m,consumers_n,consumers_k,cluster_n,cluster_k,"
      "clusters_n,"
      "stages,makes_terms,sums_in_ring,warp_tiles,total_in_registers,shared,chosen,right,hash,us");
  int wrong = 0;
  for (std::string line; std::getline(std::cin, line);) wrong += Sweep(Case(line), options, stream).run();
  if (wrong) std::fprintf(stderr, "%d plans gave a wrong result\n", wrong);
  return wrong > 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "sweep: %s\n", error.what());
  return 2;
}
