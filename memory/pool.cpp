#include "memory/pool.hpp"

#include <algorithm>
#include <utility>

#include "base/blocks.hpp"

namespace zerort {
namespace {

constexpr std::int64_t kSmallestChunk = 64 << 10;

std::int64_t pooled_size(std::int64_t bytes) {
  return round_up(std::max<std::int64_t>(bytes, 1), kAlignment);
}

}  // namespace

std::byte* Pool::acquire(std::int64_t bytes, Stream stream) {
  bytes = pooled_size(bytes);
  std::byte* data = place(bytes);
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t end = start + bytes;
  for (Hazard& hazard : hazards_) {
    if (hazard.end <= start || end <= hazard.start) continue;
    device_.wait(stream, hazard.last_use);
    // First fit takes a free range from its front, so what is left of a hazard is its back.
    hazard.start = end;
  }
  std::erase_if(hazards_, [](const Hazard& hazard) { return hazard.start >= hazard.end; });
  return data;
}

void Pool::release(void* data, std::int64_t bytes, Event last_use) {
  bytes = pooled_size(bytes);
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  for (Chunk& chunk : chunks_) {
    if (const auto offset = chunk.offset_of(data)) {
      chunk.free.give(*offset, bytes);
      break;
    }
  }
  if (!last_use) return;
  if (!hazards_.empty() && hazards_.back().end == start && hazards_.back().last_use == last_use) {
    hazards_.back().end += bytes;
  } else {
    hazards_.push_back({start, start + bytes, std::move(last_use)});
  }
}

std::int64_t Pool::position_of(const void* data) const {
  std::int64_t before = 0;
  for (const Chunk& chunk : chunks_) {
    if (const auto offset = chunk.offset_of(data)) return before + *offset;
    before += chunk.bytes;
  }
  return before;
}

std::optional<std::int64_t> Pool::Chunk::offset_of(const void* data) const {
  const auto offset = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(data) -
                                                reinterpret_cast<std::uintptr_t>(buffer.data()));
  return offset >= 0 && offset < bytes ? std::optional(offset) : std::nullopt;
}

std::byte* Pool::place(std::int64_t bytes) {
  for (Chunk& chunk : chunks_) {
    if (const auto offset = chunk.free.take(bytes)) return chunk.buffer.data() + *offset;
  }
  const std::int64_t size = std::max(bytes, kSmallestChunk);
  Chunk& chunk = chunks_.emplace_back(Chunk{grow_(size), size, {}});
  if (size > bytes) chunk.free.give(bytes, size - bytes);
  return chunk.buffer.data();
}

}  // namespace zerort
