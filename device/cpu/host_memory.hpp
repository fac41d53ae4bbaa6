#pragma once

#include <cstdint>
#include <filesystem>

#include "device/device.hpp"

namespace zerort {

/// Memory of this process alone, on huge pages where it is large enough. Throws MemoryError.
Buffer allocate_private(std::int64_t bytes);

/// Gives the whole pages within a range of such memory back to the system.
void discard_private(void* data, std::int64_t bytes) noexcept;

struct AvailableMemory {
  std::int64_t bytes;
  std::int64_t swap_bytes;
};

/// What the host can still give this process, within the limits of its cgroup and those above it.
/// `root` has proc/ and sys/. What cannot be read sets no limit.
AvailableMemory available_memory(const std::filesystem::path& root = "/");

/// What this process has taken from malloc() and not freed. 0 if it has replaced malloc().
std::int64_t heap_bytes();

/// The bytes that this process has resident, where shared pages count by their share. 0 without
/// /proc.
std::int64_t proportional_set_size();

}  // namespace zerort
