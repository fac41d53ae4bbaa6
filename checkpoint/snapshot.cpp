#include "checkpoint/snapshot.hpp"

#include <algorithm>
#include <utility>

#include "base/file_views.hpp"

namespace zerort::checkpoint {
namespace {

void read_entry(const ShardEntry& entry, std::int64_t first, const View& part) {
  if (entry.read) return entry.read(first, part);
  std::ranges::copy(bytes_in(part_of(entry.values, first, part.elements())),
                    bytes_in(part).begin());
}

ShardEntry copy_to_memory(const ShardEntry& entry, std::byte* to) {
  const View values(to, entry.values.type(), entry.values.shape());
  read_entry(entry, 0, values);
  return {entry.name, values};
}

ShardEntry copy_to_file(const ShardEntry& entry, const ScratchFile& file, std::int64_t offset) {
  constexpr std::int64_t kWindow = 1 << 20;
  const DType type = entry.values.type();
  const std::int64_t elements = entry.values.elements();
  std::vector<std::byte> window(bytes_of(type, std::min(kWindow, elements)));
  for (std::int64_t done = 0; done < elements; done += kWindow) {
    const View part(window.data(), type, {std::min(kWindow, elements - done)});
    read_entry(entry, done, part);
    file.write(offset + bytes_of(type, done), bytes_in(part));
  }
  return {entry.name,
          {nullptr, type, entry.values.shape()},
          [&file, offset](std::int64_t first, const View& part) {
            file.read(offset + bytes_of(part.type(), first), bytes_in(part));
          }};
}

}  // namespace

void detach(Contribution& contribution, Snapshot& snapshot,
            const std::function<Snapshot(std::int64_t bytes)>& make) {
  const auto room_for = [](const ShardEntry& entry) {
    return round_up(bytes_of(entry.values.type(), entry.values.elements()), 64);
  };
  std::int64_t needed = 0;
  for (const ShardEntry& entry : contribution.entries) needed += room_for(entry);
  if (needed > snapshot.bytes) {
    snapshot = {};
    // The program's bytes vary in length, and fresh pages cost more than the copy does.
    snapshot = make(round_up(needed, 64 << 10));
  }
  std::int64_t offset = 0;
  for (ShardEntry& entry : contribution.entries) {
    entry = snapshot.file ? copy_to_file(entry, *snapshot.file, offset)
                          : copy_to_memory(entry, snapshot.memory.data() + offset);
    offset += room_for(entry);
  }
}

}  // namespace zerort::checkpoint
