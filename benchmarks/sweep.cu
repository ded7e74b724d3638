// Times the launch plans for some problems, to show how far `choose_plan` is from the best one.
//
// Reads lines of "format dtype n k rows [segments...] [epilogue]" and writes CSV. The epilogue is `swiglu`,
// `residual`, `f32` for float32 outputs, or `heads=D`, which is `fused_qkv` with norms and RoPE and with
// every head one of Q. Plans with the same segments must agree bit for bit, and the first of them must agree
// with the host's decoder. With --check it times nothing and allocates nothing spare, which suits
// compute-sanitizer.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <map>
#include <set>
#include <sstream>

#include "cost.h"
#include "matmul/matmul.h"

using namespace jax_nvfp4;

namespace {

constexpr size_t kWorkingSet = 400e6;
constexpr double kHopeless = 1.5;  // times the chosen plan's cost, beyond which a plan is not timed

__host__ __device__ uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7FEB352Du, x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

// Without each byte's bit 6, no scale or weight is huge.
__host__ __device__ uint32_t weight_word(size_t i) { return mix(i) & 0xBFBFBFBF; }
__host__ __device__ float activation(size_t i) { return (int(mix(~i) % 509) - 254) / 128.0f; }

__global__ void fill_weights(uint32_t* words, size_t count, size_t period) {
  const size_t i = blockIdx.x * size_t{blockDim.x} + threadIdx.x;
  if (i < count) words[i] = weight_word(i % period);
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
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    sum += mix(words[i] + mix(i));
  atomicAdd(hash, sum);
}

struct Buffer {
  uint8_t* data = nullptr;
  explicit Buffer(size_t bytes) { check(bytes ? cudaMalloc(&data, bytes) : cudaSuccess); }
  ~Buffer() { cudaFree(data); }
};

// The relative L2 error of the last row's last tile.
double error_of(const Variant& variant, const Params& p, int rows) {
  const int tile = (p.n - 1) / kTileN, outputs = p.n - tile * kTileN, chunks = ceil_div(p.k, kChunkK);
  std::vector<uint32_t> words(variant.tile_bytes / 4);
  std::vector<float> values(kTileN * kChunkK), got(outputs);
  std::vector<double> sums(outputs);
  for (int c = 0; c < chunks; ++c) {
    const size_t first = ((size_t(tile / 4) * chunks + c) * 4 + tile % 4) * words.size();
    for (size_t i = 0; i < words.size(); ++i) words[i] = weight_word(first + i);
    variant.decode(words.data(), values.data());
    for (int i = 0; i < outputs * kChunkK; ++i) {
      const int k = c * kChunkK + i % kChunkK;
      if (k < p.k) sums[i / kChunkK] += double{values[i]} * activation(size_t(rows - 1) * p.k + k);
    }
  }
  check(cudaMemcpy(got.data(), static_cast<float*>(p.out.data) + size_t(rows) * p.n - outputs, 4 * outputs,
                   cudaMemcpyDefault));
  double error = 0, norm = 0;
  for (int i = 0; i < outputs; ++i) error += std::pow(got[i] - sums[i], 2), norm += sums[i] * sums[i];
  return std::sqrt(error / norm);
}

template <class Launch>
float microseconds(cudaStream_t stream, int calls, Launch launch) {
  constexpr int kReplays = 3;
  cudaGraph_t graph;
  cudaGraphExec_t program;
  cudaEvent_t start, end;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int i = 0; i < calls; ++i) launch(i);
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&program, graph));
  cudaEventCreate(&start), cudaEventCreate(&end);
  for (int i = 0; i <= kReplays; ++i) {
    check(cudaGraphLaunch(program, stream));
    if (i == 0) cudaEventRecord(start, stream);
  }
  cudaEventRecord(end, stream);
  check(cudaEventSynchronize(end));
  float milliseconds;
  cudaEventElapsedTime(&milliseconds, start, end);
  cudaEventDestroy(start), cudaEventDestroy(end), cudaGraphExecDestroy(program), cudaGraphDestroy(graph);
  return 1e3f * milliseconds / (kReplays * calls);
}

// Returns the number of plans whose result was wrong.
int sweep(const std::string& line, const Gpu& gpu, cudaStream_t stream, bool timed) {
  std::string name, type;
  int n = 0, k = 0, rows = 0;
  std::istringstream fields(line);
  fields >> name >> type >> n >> k >> rows;
  if (n < 1 || k < 8 || k % 8 || rows < 1) return std::fprintf(stderr, "bad line: %s\n", line.c_str()), 1;
  std::set<int> splits;
  std::string epilogue;
  for (std::string word; fields >> word;) {
    std::isdigit(word[0]) ? void(splits.insert(std::stoi(word))) : void(epilogue = word);
  }
  int head_dim = 0;
  std::sscanf(epilogue.c_str(), "heads=%d", &head_dim);
  const Dtype dtype = type == "f32" ? Dtype::kF32 : type == "f16" ? Dtype::kF16 : Dtype::kBf16;
  const Variant& variant = find_format(name)[dtype];
  Params wanted = {};
  wanted.x.dtype = dtype, wanted.out.dtype = epilogue == "f32" ? Dtype::kF32 : dtype;
  wanted.n = n, wanted.k = k, wanted.swiglu = epilogue == "swiglu";
  const Problem problem = problem_of(variant, rows, n, k, false, head_dim, has_boxed_outputs(wanted));
  const Plan chosen = choose_plan(problem, gpu, choose_segments(n, k, variant.tile_bytes)).value();
  splits.insert(chosen.segments);

  const size_t bytes =
      size_t(ceil_div(n, kBlockN)) * ceil_div(k, kChunkK) * kTilesPerBlock * variant.tile_bytes;
  const size_t copies = timed ? std::max<size_t>(3, kWorkingSet / bytes) : 1, inputs = size_t(rows) * k,
               outputs = size_t(rows) * n;
  Buffer weights(copies * bytes), x(inputs * bytes_of(dtype)), scratch(4 * inputs), out(4 * outputs),
      scale(4), hash(4), turns(4 * rows * head_dim),
      residual(epilogue == "residual" ? outputs * bytes_of(dtype) : 0);
  wanted.x.data = x.data, wanted.out.data = out.data, wanted.residual = residual.data;
  if (residual.data)
    fill_activations<<<ceil_div(outputs, 256), 256, 0, stream>>>(residual.data, dtype, outputs);
  fill_weights<<<ceil_div(copies * bytes / 4, 256), 256, 0, stream>>>(
      reinterpret_cast<uint32_t*>(weights.data), copies * bytes / 4, bytes / 4);
  fill_activations<<<ceil_div(inputs, 256), 256, 0, stream>>>(x.data, dtype, inputs);
  if (head_dim) fill_activations<<<rows, head_dim, 0, stream>>>(turns.data, Dtype::kF32, rows * head_dim);
  const float one = 1;
  check(cudaMemcpy(scale.data, &one, 4, cudaMemcpyDefault));

  int wrong = 0;
  std::map<int, uint32_t> hashes;
  const auto measure = [&](const Plan& plan, bool is_chosen) {
    Params p = {};
    p.x = {x.data, dtype}, p.out = {out.data, Dtype::kF32}, p.n = n, p.k = k;
    const auto launch = [&](int copy) {
      Queue queue(stream, gpu);
      p.w = {weights.data + copy * bytes, reinterpret_cast<float*>(scale.data), false};
      const float* table = reinterpret_cast<float*>(turns.data);
      Heads heads = {{p.w, p.w, p.w},
                     {0, n, n, n},
                     {p.out},
                     {},
                     {{turns.data, Dtype::kF32}},
                     table,
                     table + rows * head_dim / 2};
      heads.head_dim = head_dim, heads.eps = heads.mean = 1;
      launch_plan(queue, variant, plan, rows, p, head_dim ? &heads : nullptr,
                  {nullptr, scratch.data, nullptr});
      queue.submit();
    };
    const auto launch_and_hash = [&] {
      cudaMemsetAsync(out.data, 0xFF, 4 * outputs, stream);
      launch(0);
      add_hashes<<<1024, 256, 0, stream>>>(reinterpret_cast<uint32_t*>(out.data), outputs,
                                           reinterpret_cast<uint32_t*>(hash.data));
    };
    cudaMemsetAsync(hash.data, 0, 4, stream);
    launch_and_hash();
    const bool accurate = hashes.count(plan.segments) || head_dim || error_of(variant, p, rows) < 1e-4;
    p = wanted;
    launch_and_hash();
    uint32_t bits;
    check(cudaMemcpy(&bits, hash.data, 4, cudaMemcpyDefault));
    const bool right = hashes.emplace(plan.segments, bits).first->second == bits && accurate;
    wrong += !right;
    const float time =
        timed ? microseconds(stream, std::max<int>(3, copies / ceil_div(rows, 128)), launch) : 0;
    std::printf("%s,%s,%d,%d,%d,%s,%s,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%08x,%.2f\n", name.c_str(),
                type.c_str(), n, k, rows, epilogue.c_str(), kKernelNames[static_cast<int>(plan.kernel)],
                plan.segments, plan.splitters(), plan.sharers, plan.parts, plan.width, plan.teams,
                plan.groups, plan.stages, plan.splits, shared_bytes(problem, plan), is_chosen, right, bits,
                time);
  };
  measure(chosen, true);
  for (int segments : splits) {
    if (segments > ceil_div(k, kChunkK)) continue;
    for (Kernel kernel : {Kernel::kWarp, Kernel::kWarpgroup, Kernel::kWide}) {
      for (const Plan& plan : candidates(problem, gpu, kernel, segments)) {
        const bool hopeless = kernel == Kernel::kWarp ? rows > 16
                                                      : nanoseconds(problem, plan, gpu) >
                                                            kHopeless * nanoseconds(problem, chosen, gpu);
        if (!timed || !hopeless) measure(plan, false);
      }
    }
  }
  std::fflush(stdout);
  return wrong;
}

}  // namespace

int main(int argc, char** argv) {
  const bool timed = argc < 2 || std::strcmp(argv[1], "--check") != 0;
  const Gpu gpu = current_gpu();
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  std::puts(
      "format,dtype,n,k,rows,epilogue,kernel,segments,splitters,sharers,parts,width,teams,groups,stages,"
      "splits,shared,chosen,right,hash,us");
  int wrong = 0;
  for (std::string line; std::getline(std::cin, line);) wrong += sweep(line, gpu, stream, timed);
  if (wrong) std::fprintf(stderr, "%d plans gave a wrong result\n", wrong);
  return wrong > 0;
}
