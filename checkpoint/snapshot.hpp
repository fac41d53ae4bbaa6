// The copy that a background save writes from while training goes on.
#pragma once

#include <cstdint>
#include <functional>

#include "checkpoint/save.hpp"
#include "device/device.hpp"
#include "device/disk.hpp"

namespace zerort::checkpoint {

/// In memory, or else in a file.
struct Snapshot {
  std::int64_t bytes = 0;
  Buffer memory;
  SharedFile file;
};

/// Copies the values into `snapshot`, and makes the entries refer to it. If it is too small, `make`
/// gives another.
void detach(Contribution& contribution, Snapshot& snapshot,
            const std::function<Snapshot(std::int64_t bytes)>& make);

}  // namespace zerort::checkpoint
