// A cache for searches that take longer than a kernel. Calls outside a CUDA graph would repeat them.
#pragma once

#include <map>
#include <mutex>

namespace jax_nvfp4 {

// `search()`, or what it gave for this key before. Each lambda has its own cache.
template <class Key, class Search>
auto memoized(const Key& key, Search search) {
  constexpr size_t kMostEntries = 1 << 14;
  static std::mutex mutex;
  static std::map<Key, decltype(search())> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  if (known.size() == kMostEntries) known.clear();
  return known[key] = search();
}

}  // namespace jax_nvfp4
