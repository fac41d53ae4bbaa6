#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "comm/cuda/links.hpp"
#include "comm/transport.hpp"

namespace zerort {

inline constexpr std::int64_t kInboxBytes = 32 << 20;

/// How GPUs are joined. Both functions are collective, among two ranks or more.
struct Fabric {
  std::function<std::unique_ptr<Links>(const std::shared_ptr<Transport>&)> open_links;
  /// Among ranks of one host. Each allocates a window whose flags are zero, and all get every
  /// rank's, or else all get none.
  std::function<std::vector<Buffer>(Transport&, std::int64_t bytes, const Allocate&)> map_windows;
  std::int64_t inbox_bytes = kInboxBytes;
  /// The end of the last call on any of its links. Copies share it, so their calls have one order.
  std::shared_ptr<Event> links_free = std::make_shared<Event>();
};

}  // namespace zerort
