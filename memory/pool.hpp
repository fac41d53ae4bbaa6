#pragma once

#include <cstdint>
#include <vector>

#include "device/device.hpp"
#include "memory/extents.hpp"

namespace zerort {

/// Short-lived buffers, reused in stream order. It grows when nothing fits and never shrinks.
///
/// A request goes to the oldest chunk with room. A sequence of requests that is repeated therefore
/// lands where it did the first time, and the pool stops growing after one pass.
class Pool {
 public:
  Pool(Device& device, Allocate grow) : device_(device), grow_(std::move(grow)) {}

  /// Work that `stream` gets from now on may use the buffer.
  std::byte* acquire(std::int64_t bytes, Stream stream);
  /// The buffer is free once `last_use` has happened.
  void release(void* data, std::int64_t bytes, Event last_use);

  /// Where a buffer lies among all the chunks. Pools that got the same requests agree on it.
  std::int64_t position_of(const void* data) const;

 private:
  struct Chunk {
    Buffer buffer;
    std::int64_t bytes;
    Extents free;

    std::optional<std::int64_t> offset_of(const void* data) const;
  };
  struct Hazard {
    std::uintptr_t start;
    std::uintptr_t end;
    Event last_use;
  };

  std::byte* place(std::int64_t bytes);

  Device& device_;
  Allocate grow_;
  std::vector<Chunk> chunks_;
  std::vector<Hazard> hazards_;  // Free ranges that queued work may still touch.
};

}  // namespace zerort
