#pragma once

#include <cstdint>

#include "device/device.hpp"

namespace zerort {

/// Memory of this process alone, on huge pages where it is large enough. Throws MemoryError.
Buffer allocate_private(std::int64_t bytes);

/// The bytes that this process has resident, where shared pages count by their share. 0 without
/// /proc.
std::int64_t proportional_set_size();

}  // namespace zerort
