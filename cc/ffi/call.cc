#include "ffi/call.h"

namespace jax_nvfp4 {
namespace {

namespace ffi = xla::ffi;

Buffer plain_buffer(const ffi::AnyBuffer& buffer) {
  using Type = ffi::DataType;
  constexpr Type kTypes[] = {Type::BF16, Type::F16, Type::F32, Type::F8E4M3FN,
                             Type::U8,   Type::U32, Type::S32, Type::S64};
  static_assert(std::size(kTypes) == Buffer::kOther, "in the order of Buffer::Type");
  const auto type = std::ranges::find(kTypes, buffer.element_type()) - kTypes;
  return {.data = buffer.untyped_data(),
          .count = int64_t(buffer.element_count()),
          .type = static_cast<Buffer::Type>(type)};
}

template <class Type>
Type entry(const ffi::Dictionary& dictionary, const std::string& where, std::string_view name) {
  const auto value = dictionary.get<Type>(name);
  if (!value.has_value()) {
    throw std::invalid_argument(where + ": '" + std::string(name) + "' is missing, or has the wrong type");
  }
  return *value;
}

Option option_named(const ffi::Dictionary& options, std::string_view name) {
  if (options.contains<int64_t>(name)) return *options.get<int64_t>(name);
  if (options.contains<float>(name)) return *options.get<float>(name);
  if (options.contains<bool>(name)) return *options.get<bool>(name);
  if (options.contains<std::string_view>(name)) return *options.get<std::string_view>(name);
  return std::monostate{};
}

Step decode_step(const std::string& key, const ffi::Dictionary& fields,
                 const std::vector<ffi::AnyBuffer>& all) {
  Step step(entry<std::string_view>(fields, key, "operation"));
  for (std::string_view name : fields) {
    if (name != "operation" && name != "buffers" && name != "options") {
      step.fail("unknown attribute '" + std::string(name) + "'");
    }
  }
  const auto buffers = entry<ffi::Dictionary>(fields, key, "buffers");
  for (std::string_view name : buffers) {
    const int64_t index = buffers.contains<int64_t>(name) ? *buffers.get<int64_t>(name) : -1;
    if (index < 0 || index >= std::ssize(all)) {
      step.fail("buffer '" + std::string(name) + "' must be an integer, the index of an operand or a result");
    }
    step.set_buffer(name, plain_buffer(all[index]));
  }
  const auto options = entry<ffi::Dictionary>(fields, key, "options");
  for (std::string_view name : options) step.set_option(name, option_named(options, name));
  return step;
}

}  // namespace

std::vector<ffi::AnyBuffer> buffers_of(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) buffers.push_back(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back(**results.get<ffi::AnyBuffer>(i));
  return buffers;
}

std::vector<Copy> run_steps(const ffi::Dictionary& attributes, const std::vector<ffi::AnyBuffer>& buffers,
                            Queue& queue) {
  std::vector<std::string> keys;
  const bool is_chain = attributes.contains("chain");
  for (size_t i = 0; i + is_chain < attributes.size(); ++i) keys.push_back("step" + std::to_string(i));
  for (std::string_view name : attributes) {
    if (name != "chain" && std::ranges::count(keys, name) == 0) {
      throw std::invalid_argument("unknown attribute '" + std::string(name) +
                                  "'. If this program was exported by another release, export it again");
    }
  }
  const auto step_at = [&](const std::string& key) {
    return decode_step(key, entry<ffi::Dictionary>(attributes, "the call", key), buffers);
  };
  std::vector<Operation> operations;
  std::vector<Copy> copies;
  for (const std::string& key : keys) {
    Step step = step_at(key);
    operations.push_back(step.read_operation());
    copies.insert(copies.end(), step.copies().begin(), step.copies().end());
  }
  resident::launch_chain(queue, operations,
                         is_chain ? step_at("chain").read_chain() : resident::ChainOptions{});
  return copies;
}

std::string explain(const CudaError& error) {
  std::string text = error.what();
  if (error.code == cudaErrorNoKernelImageForDevice || error.code == cudaErrorInvalidDeviceFunction) {
    text += ". The extension was built for " JAX_NVFP4_ARCHITECTURES
            "; reinstall jax_nvfp4 on this machine, or with this GPU in JAX_NVFP4_ARCHITECTURES";
  } else if (error.code == cudaErrorInsufficientDriver) {
    text += ". Install a newer NVIDIA driver, or reinstall jax_nvfp4 with an nvcc that this one supports";
  }
  return text;
}

ffi::Error guarded(const std::function<void()>& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const CudaError& error) {
    return ffi::Error::Internal("jax_nvfp4: " + explain(error));
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("jax_nvfp4: ") + error.what());
  }
}

}  // namespace jax_nvfp4
