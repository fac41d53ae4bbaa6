#pragma once

#include <c10/core/CPUAllocator.h>

#include <cstdint>
#include <cstdlib>
#include <new>

#include "common/keep_pages.hpp"

namespace lm {

/// Aligns by hand. glibc cannot reuse a freed aligned block for the next of the same size, since it
/// looks for room to align in as well, so a heap that keeps its pages would hold each several
/// times.
class ReusingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    auto* block = static_cast<std::uint8_t*>(std::malloc(bytes + kAlignment));
    if (block == nullptr) throw std::bad_alloc();
    const std::size_t offset = kAlignment - reinterpret_cast<std::uintptr_t>(block) % kAlignment;
    std::uint8_t* data = block + offset;
    data[-1] = static_cast<std::uint8_t>(offset);
    return {data, data, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static constexpr std::size_t kAlignment = 64;

  static void release(void* data) {
    if (auto* bytes = static_cast<std::uint8_t*>(data)) std::free(bytes - bytes[-1]);
  }
};

/// Call it before the first tensor is made.
inline void reuse_tensor_memory() {
  example::keep_freed_pages();
  static auto* const allocator = new ReusingAllocator;  // Tensors may outlast main().
  c10::SetCPUAllocator(allocator);
}

}  // namespace lm
