// The kernel launches of one custom call, gathered first and then submitted to a stream.
//
// They overlap by programmatic dependent launch (PDL): each kernel after the first may start before the one
// before it ends. So every kernel keeps to these rules, with the functions of `pdl.cuh`:
//
//   1. It calls `wait_for_previous_kernel` before it writes anything, or reads an operand that its operation
//      declares as awaited. The other operands were complete before the call, and may be fetched at once.
//   2. It may call `trigger_next_kernel`, which lets the next kernel of the call start.
//   3. Every thread that wrote global memory calls `flush_writes` before it exits.
//
// The kernel after the last one is XLA's, and is a programmatic dependent too. It does wait for us, but ptxas
// may have moved its read-only loads above that wait. So the last kernel does not trigger. It still releases
// XLA's kernel when its CTAs exit, which is before the hardware flushes their writes: hence rule 3.
//
// That fence takes half a microsecond, so in a CUDA graph an empty node after the last kernel takes its
// place. A programmatic edge can only join two kernels, and any other edge waits for the flush.
#pragma once

#include <memory>
#include <string>
#include <typeinfo>
#include <vector>

#include "device/gpu.h"
#include "device/tensor_map.h"

namespace jax_nvfp4 {

// A kernel's place among those of its call. It is every kernel's first parameter.
struct Pdl {
  bool starts_early;   // it may start before the kernel before it has ended
  bool triggers_next;  // another of our kernels follows it
  bool flushes;        // a kernel that we do not know may start as soon as it exits
};

struct LaunchShape {
  dim3 grid, block;
  int shared_bytes = 0;
  int cluster = 1;  // CTAs, along x
  // Whether all its CTAs must be on the GPU at once. Such a kernel overlaps no other.
  bool cooperative = false;
};

struct Launch {
  // A copy of one of the kernel's arguments after its `Pdl`.
  struct Argument {
    const std::type_info& type;
    std::shared_ptr<const void> value;
  };

  std::string name;
  const void* kernel;
  LaunchShape shape;
  std::vector<Argument> arguments;

  // The argument of this type, or null.
  template <class Type>
  const Type* argument() const {
    for (const Argument& one : arguments) {
      if (one.type == typeid(Type)) return static_cast<const Type*>(one.value.get());
    }
    return nullptr;
  }
};

class Queue {
 public:
  // The dry run passes its own `encode`, since it has no driver.
  explicit Queue(const Gpu& gpu, TensorMapEncoder encode = encode_tensor_map) : gpu(gpu), encode(encode) {}

  // For a kernel that was picked from a table, and has lost its type.
  template <class... Arguments>
  void add(const std::string& name, const void* kernel, const LaunchShape& shape,
           const Arguments&... arguments) {
    launches_.push_back(
        {name, kernel, shape, {{typeid(Arguments), std::make_shared<const Arguments>(arguments)}...}});
  }

  template <class... Arguments>
  void add(const std::string& name, void (*kernel)(Pdl, Arguments...), const LaunchShape& shape,
           const Arguments&... arguments) {
    add(name, reinterpret_cast<const void*>(kernel), shape, arguments...);
  }

  // Whether a kernel that is added now may start early.
  bool next_starts_early() const { return pdl(launches_.size()).starts_early; }

  const std::vector<Launch>& launches() const { return launches_; }

  // Final only once all launches are added, since a later step may have no kernel.
  Pdl pdl(size_t launch) const {
    const bool is_last = launch + 1 >= launches_.size();
    const auto overlaps = [&](size_t i) { return i >= launches_.size() || !launches_[i].shape.cooperative; };
    return {.starts_early = launch > 0 && gpu.dependent_launch && overlaps(launch - 1) && overlaps(launch),
            .triggers_next = !is_last,
            .flushes = is_last};
  }

  void submit(cudaStream_t stream) const;

  const Gpu gpu;
  const TensorMapEncoder encode;

 private:
  std::vector<Launch> launches_;
};

}  // namespace jax_nvfp4
