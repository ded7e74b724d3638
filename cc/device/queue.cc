#include "device/queue.h"

#include <cstdlib>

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

}  // namespace

void Queue::submit(cudaStream_t stream) const {
  const char* text = std::getenv("FENCE");  // EXPERIMENT
  const int mode = text ? std::atoi(text) : 2;
  cudaStreamCaptureStatus status;
  cudaGraph_t graph;
  const cudaGraphNode_t* last;
  size_t count;
  check(cudaStreamIsCapturing(stream, &status));
  const bool captured = status == cudaStreamCaptureStatusActive;
  for (size_t i = 0; i < launches_.size(); ++i) {
    Pdl own = pdl(i);
    if (mode == 0 || (mode >= 2 && captured)) own.flushes = false;
    launch_on(stream, gpu, launches_[i], own);
  }
  if (mode == 2 && captured && !launches_.empty()) {
    cudaGraphNode_t empty;
    check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph, &last, nullptr, &count));
    check(cudaGraphAddEmptyNode(&empty, graph, last, count));
    check(cudaStreamUpdateCaptureDependencies(stream, &empty, nullptr, 1, cudaStreamSetCaptureDependencies));
  }
}

}  // namespace jax_nvfp4
