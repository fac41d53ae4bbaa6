#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/settings.hpp"
#include "device/device.hpp"
#include "device/disk.hpp"

namespace zerort {

/// Where some state's bytes are kept.
class Place {
 public:
  virtual ~Place() = default;

  virtual Medium medium() const = 0;
  /// Whether that side can use them where they lie. Otherwise they must be copied to it.
  virtual bool reachable_from(Side side) const = 0;
  /// For a side that reaches them.
  virtual std::byte* address(std::int64_t offset) const = 0;
  /// For those on disk.
  virtual SharedFile file() const = 0;

  // Memory is copied in the stream's order. A file is copied at once, and only to or from the host.
  virtual void read(std::int64_t offset, std::int64_t bytes, void* to, Stream stream) const = 0;
  virtual void write(std::int64_t offset, std::int64_t bytes, const void* from, Stream stream) = 0;
  /// Only before anything has been written.
  virtual void zero(std::int64_t bytes, Stream stream) = 0;
};

/// In the device's own memory, or in pinned memory beside it.
std::unique_ptr<Place> place_in_memory(Device& device, Medium medium, Buffer buffer);
std::unique_ptr<Place> place_on_disk(Disk& disk, SharedFile file);

}  // namespace zerort
