// One rank's file: safetensors, whose last tensor holds a checksum for each chunk of the others. A
// reader can thus check any range without reading the rest.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/file.hpp"
#include "checkpoint/manifest.hpp"
#include "zerort/safetensors.hpp"

namespace zerort::checkpoint {

constexpr std::int64_t kChunkBytes = 64 << 10;
constexpr std::string_view kSharedBytesName = "bytes/shared";
constexpr std::string_view kRankBytesName = "bytes/rank";

struct ShardEntry {
  std::string name;
  ConstView values;
  /// If set, it fills a host view with the elements from `first` on, and `values` has no address.
  std::function<void(std::int64_t first, const View& part)> read;
};

/// Writes the file, and returns once it is on the disk.
SavedFile write_shard(const std::filesystem::path& path, std::vector<ShardEntry> entries);

/// Whether write_shard() wrote the file, or began to. Throws InputError if it cannot be read.
bool is_shard(const std::filesystem::path& path);

/// Gives only bytes that match their checksums. Throws InputError, naming the file and the cause.
class ShardReader {
 public:
  struct Entry {
    TensorInfo info;
    std::int64_t offset = 0;
    std::int64_t bytes = 0;
    std::int64_t first_chunk = 0;
  };

  ShardReader(std::filesystem::path path, const SavedFile& expected);

  /// Throws unless there is such an entry, of this type and, where one is given, size.
  const Entry& entry(std::string_view name, DType type,
                     std::optional<std::int64_t> elements = {}) const;
  const Entry& entry(const TensorInfo& info) const {
    return entry(info.name, info.type, info.shape.elements());
  }
  void read(const Entry& entry, std::int64_t offset, std::span<std::byte> bytes);
  /// Reads every entry.
  void verify();

  bool is_open() const { return file_.has_value(); }
  /// Gives up the descriptor and the cache until the next read.
  void close();

 private:
  struct CachedChunk {
    std::optional<std::int64_t> number;
    std::vector<std::byte> bytes;
  };

  const std::vector<std::byte>& cached_chunk(const Entry& entry, std::int64_t begin);
  void read_chunks(const Entry& entry, std::int64_t offset, std::span<std::byte> bytes);

  std::filesystem::path path_;
  std::optional<File> file_;
  std::map<std::string, Entry, std::less<>> entries_;
  std::vector<std::uint64_t> checksums_;
  // The last chunks that were wanted only in part, since the next reads usually want the rest. A
  // compact field is read by turns with its base. The latest is first.
  std::array<CachedChunk, 2> cache_;
};

}  // namespace zerort::checkpoint
