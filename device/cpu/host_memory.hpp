#pragma once

#include <cstdint>

#include "device/device.hpp"

namespace zerort {

/// Memory of this process alone, on huge pages where it is large enough. Throws MemoryError.
Buffer allocate_private(std::int64_t bytes);

}  // namespace zerort
