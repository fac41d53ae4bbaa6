#include "device/cpu/host_memory.hpp"

#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string>

#include "base/blocks.hpp"
#include "base/fail.hpp"
#include "base/file.hpp"
#include "base/log.hpp"

namespace zerort {
namespace {

constexpr std::int64_t kNoLimit = INT64_MAX / 4;

/// The number after `key` in a file of the kernel's, or with no key the one that it starts with.
std::optional<std::int64_t> number_in(const std::filesystem::path& file,
                                      std::string_view key = "") {
  std::ifstream words(file);
  for (std::string word; word != key;) {
    if (!(words >> word)) return std::nullopt;
  }
  std::int64_t number = 0;
  return words >> number ? std::optional(std::min(number, kNoLimit)) : std::nullopt;
}

/// The names that a version of cgroups gives to the same things.
struct CgroupFiles {
  std::string_view controller, mount, limit, usage, stat_prefix;
};
constexpr CgroupFiles kCgroupVersions[] = {
    {"::", "sys/fs/cgroup", "memory.max", "memory.current", ""},
    {":memory:", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_"}};

void apply_limits(const std::filesystem::path& group, const CgroupFiles& files,
                  AvailableMemory& left) {
  std::int64_t used = number_in(group / files.usage).value_or(0);
  for (const char* cache : {"active_file", "inactive_file"}) {
    used -= number_in(group / "memory.stat", std::string(files.stat_prefix) + cache).value_or(0);
  }
  left.bytes = std::min(left.bytes, number_in(group / files.limit).value_or(kNoLimit) - used);
  left.swap_bytes =
      std::min(left.swap_bytes, number_in(group / "memory.swap.max").value_or(kNoLimit));
}

[[noreturn]] void refuse_allocation() {
  if (const std::int64_t limit = soft_limit(RLIMIT_AS); limit != INT64_MAX) {
    fail<MemoryError>("the host refused the memory, and ulimit -v is {}", format_bytes(limit));
  }
  fail_errno<MemoryError>("the host refused the memory");
}

}  // namespace

Buffer allocate_private(std::int64_t bytes) {
  constexpr std::int64_t kHugePage = 2 << 20;
  if (bytes == 0) return {};
  if (bytes < kHugePage) {
    void* data = std::aligned_alloc(kAlignment, round_up(bytes, kAlignment));
    if (data == nullptr) refuse_allocation();
    return {{data, std::free}};
  }
  // Mapped, not malloc'ed: it then goes back to the system the moment that it is freed.
  const auto length = static_cast<std::size_t>(bytes + kHugePage);
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) refuse_allocation();
  void* data = mapping;
  std::size_t room = length;
  std::align(kHugePage, bytes, data, room);
  madvise(data, bytes, MADV_HUGEPAGE);
  return {{data, [mapping, length](void*) { munmap(mapping, length); }}};
}

void discard_private(void* data, std::int64_t bytes) noexcept {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  auto room = static_cast<std::size_t>(bytes);
  if (std::align(page, page, data, room) != nullptr)
    madvise(data, room - room % page, MADV_DONTNEED);
}

AvailableMemory available_memory(const std::filesystem::path& root) {
  const auto meminfo = [&](std::string_view key) {
    return number_in(root / "proc/meminfo", key).value_or(kNoLimit >> 10) << 10;
  };
  AvailableMemory left{meminfo("MemAvailable:"), meminfo("SwapFree:")};
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const CgroupFiles& files : kCgroupVersions) {
      const std::size_t found = line.find(files.controller);
      if (found == std::string::npos) continue;
      std::filesystem::path group = root / files.mount;
      apply_limits(group, files, left);
      const std::filesystem::path own = line.substr(found + files.controller.size());
      for (const auto& part : own.relative_path()) apply_limits(group /= part, files, left);
    }
  }
  left.bytes = std::max<std::int64_t>(left.bytes, 0);
  return left;
}

std::int64_t heap_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<std::int64_t>(heap.uordblks + heap.hblkhd);
}

std::int64_t proportional_set_size() {
  return number_in("/proc/self/smaps_rollup", "Pss:").value_or(0) << 10;
}

}  // namespace zerort
