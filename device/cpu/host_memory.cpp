#include "device/cpu/host_memory.hpp"

#include <sys/mman.h>

#include <cstdlib>
#include <fstream>
#include <string>

#include "base/blocks.hpp"
#include "base/fail.hpp"

namespace zerort {

Buffer allocate_private(std::int64_t bytes) {
  constexpr std::int64_t kHugePage = 2 << 20;
  if (bytes == 0) return {};
  if (bytes < kHugePage) {
    void* data = std::aligned_alloc(kAlignment, round_up(bytes, kAlignment));
    if (data == nullptr) fail_errno<MemoryError>("the host refused the memory");
    return {{data, std::free}};
  }
  // Mapped, not malloc'ed: it then goes back to the system the moment that it is freed.
  const auto length = static_cast<std::size_t>(bytes + kHugePage);
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) fail_errno<MemoryError>("the host refused the memory");
  void* data = mapping;
  std::size_t room = length;
  std::align(kHugePage, bytes, data, room);
  madvise(data, bytes, MADV_HUGEPAGE);
  return {{data, [mapping, length](void*) { munmap(mapping, length); }}};
}

std::int64_t proportional_set_size() {
  std::ifstream rollup("/proc/self/smaps_rollup");
  for (std::string line; std::getline(rollup, line);) {
    if (line.starts_with("Pss:")) return std::atoll(line.c_str() + 4) * 1024;
  }
  return 0;
}

}  // namespace zerort
