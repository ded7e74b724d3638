#include "device/queue.h"

namespace jax_nvfp4 {
namespace {

void launch_on(cudaStream_t stream, const Gpu& gpu, const Launch& launch, Pdl pdl) {
  const LaunchShape& shape = launch.shape;
  if (shape.shared_bytes > 0) {  // always the same limit, since other threads launch the same kernels
    check(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.shared_bytes));
  }

  if (gpu.carveout) {
    check(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributePreferredSharedMemoryCarveout, *gpu.carveout));
  }

  std::vector<cudaLaunchAttribute> attributes;
  if (pdl.starts_early) {
    attributes.push_back({.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                          .val = {.programmaticStreamSerializationAllowed = 1}});
  }
  if (shape.cluster > 1) {
    attributes.push_back(
        {.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {unsigned(shape.cluster), 1, 1}}});
  }
  if (shape.cooperative)
    attributes.push_back({.id = cudaLaunchAttributeCooperative, .val = {.cooperative = 1}});
  const cudaLaunchConfig_t config = {.gridDim = shape.grid,
                                     .blockDim = shape.block,
                                     .dynamicSmemBytes = size_t(shape.shared_bytes),
                                     .stream = stream,
                                     .attrs = attributes.data(),
                                     .numAttrs = unsigned(attributes.size())};

  std::vector<void*> arguments = {&pdl};
  for (const Launch::Argument& one : launch.arguments)
    arguments.push_back(const_cast<void*>(one.value.get()));
  check(cudaLaunchKernelExC(&config, launch.kernel, arguments.data()));
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream, &status));
  return status == cudaStreamCaptureStatusActive;
}

// Makes whatever the stream captures next depend on an empty node, in place of the last kernel.
void capture_empty_node(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  cudaGraph_t graph;
  const cudaGraphNode_t* last;
  size_t count;
  cudaGraphNode_t empty;
#if CUDART_VERSION >= 13000  // both calls gained an argument for the edges' data
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph, &last, nullptr, &count));
  check(cudaGraphAddEmptyNode(&empty, graph, last, count));
  check(cudaStreamUpdateCaptureDependencies(stream, &empty, nullptr, 1, cudaStreamSetCaptureDependencies));
#else
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph, &last, &count));
  check(cudaGraphAddEmptyNode(&empty, graph, last, count));
  check(cudaStreamUpdateCaptureDependencies(stream, &empty, 1, cudaStreamSetCaptureDependencies));
#endif
}

}  // namespace

void Queue::submit(cudaStream_t stream) const {
  if (launches_.empty()) return;
  const bool in_graph = is_capturing(stream);
  for (size_t i = 0; i < launches_.size(); ++i) {
    Pdl own = pdl(i);
    if (in_graph) own.flushes = false;
    launch_on(stream, gpu, launches_[i], own);
  }
  if (in_graph) capture_empty_node(stream);
}

}  // namespace jax_nvfp4
