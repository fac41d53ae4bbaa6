#include "checkpoint/shard_file.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/fail.hpp"
#include "base/file_views.hpp"
#include "base/safetensors_header.hpp"
#include "checkpoint/checksum.hpp"

namespace zerort::checkpoint {
namespace {

constexpr std::string_view kTableName = "checksums";
// Hashed and copied in one visit to the core's cache.
constexpr std::int64_t kVisitBytes = 4 * kChunkBytes;

std::int64_t chunks_in(std::int64_t bytes) { return (bytes + kChunkBytes - 1) / kChunkBytes; }

std::span<const std::byte> chunk_at(std::span<const std::byte> bytes, std::int64_t chunk) {
  const auto rest = bytes.subspan(static_cast<std::size_t>(chunk * kChunkBytes));
  return rest.first(std::min<std::size_t>(kChunkBytes, rest.size()));
}

std::uint64_t file_checksum(std::string header, std::span<const std::uint64_t> table) {
  header.append(reinterpret_cast<const char*>(table.data()), table.size_bytes());
  return checksum_of(header);
}

}  // namespace

SavedFile write_shard(const std::filesystem::path& path, std::vector<ShardEntry> entries) {
  entries = widest_first(entries, [](const ShardEntry& entry) { return entry.values.type(); });
  std::vector<TensorInfo> tensors;
  std::int64_t chunks = 0;
  for (const auto& [name, values, read] : entries) {
    tensors.push_back({name, values.type(), {values.elements()}});
    chunks += chunks_in(bytes_of(values.type(), values.elements()));
  }
  tensors.push_back({std::string(kTableName), DType::u8, {chunks, sizeof(std::uint64_t)}});
  const std::string header = safetensors_header(tensors);

  File file = File::create(path);
  file.append(std::as_bytes(std::span(header)));
  std::vector<std::uint64_t> table;
  std::vector<std::byte> window(kVisitBytes);
  for (const auto& [name, values, read] : entries) {
    const std::int64_t step = kVisitBytes / bytes_of(values.type(), 1);
    for (std::int64_t done = 0; done < values.elements(); done += step) {
      const View part(window.data(), values.type(), {std::min(step, values.elements() - done)});
      if (read) read(done, part);
      const auto bytes = bytes_in(read ? ConstView(part) : part_of(values, done, part.elements()));
      for (std::int64_t chunk = 0; chunk < chunks_in(std::ssize(bytes)); ++chunk) {
        table.push_back(checksum_of(chunk_at(bytes, chunk)));
      }
      file.append(bytes);
    }
  }
  file.append(std::as_bytes(std::span(table)));
  file.sync();
  return {file.size(), file_checksum(header, table)};
}

bool is_shard(const std::filesystem::path& path) {
  return is_own_safetensors(File::open(path), kTableName);
}

ShardReader::ShardReader(std::filesystem::path path, const SavedFile& expected)
    : path_(std::move(path)), file_(File::open(path_)) {
  if (file_->size() != expected.bytes) {
    fail("{}: the file is {}: it has {} bytes, and the manifest says {}", path_.string(),
         file_->size() < expected.bytes ? "truncated" : "too long", file_->size(), expected.bytes);
  }
  std::vector<StoredTensor> tensors = read_safetensors_header(*file_);
  std::ranges::sort(tensors, {}, &StoredTensor::offset);
  std::int64_t chunks = 0;
  for (const auto& [info, offset, foreign_type] : tensors) {
    if (!foreign_type.empty()) {
      fail("{}: {} has the unknown type {}", path_.string(), info.name, foreign_type);
    }
    const std::int64_t bytes = bytes_of(info.type, info.shape.elements());
    entries_.emplace(info.name, Entry{info, offset, bytes, chunks});
    if (info.name != kTableName) chunks += chunks_in(bytes);
  }

  const std::int64_t table_offset =
      entry(kTableName, DType::u8, bytes_of(DType::i64, chunks)).offset;
  entries_.erase(std::string(kTableName));
  checksums_.resize(static_cast<std::size_t>(chunks));
  file_->read(table_offset, std::as_writable_bytes(std::span(checksums_)));
  std::string header(static_cast<std::size_t>(tensors.front().offset), '\0');
  file_->read(0, std::as_writable_bytes(std::span(header)));
  if (file_checksum(std::move(header), checksums_) != expected.checksum) {
    fail(
        "{}: it does not match its checksum in the manifest, so it is altered or from another save",
        path_.string());
  }
}

const ShardReader::Entry& ShardReader::entry(std::string_view name, DType type,
                                             std::optional<std::int64_t> elements) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) fail("{}: it has no tensor {}", path_.string(), name);
  const TensorInfo& info = found->second.info;
  if (info.type != type || (elements && *elements != info.shape.elements())) {
    fail("{}: {} is {} {}, which is not what the checkpoint calls for", path_.string(), name,
         zerort::name_of(info.type), info.shape.to_string());
  }
  return found->second;
}

void ShardReader::read_chunks(const Entry& entry, std::int64_t offset, std::span<std::byte> bytes) {
  if (!file_) file_ = File::open(path_);
  file_->read(entry.offset + offset, bytes);
  const std::int64_t first = entry.first_chunk + offset / kChunkBytes;
  for (std::int64_t chunk = 0; chunk < chunks_in(std::ssize(bytes)); ++chunk) {
    const auto part = chunk_at(bytes, chunk);
    if (checksum_of(part) != checksums_[static_cast<std::size_t>(first + chunk)]) {
      const std::int64_t begin = entry.offset + offset + chunk * kChunkBytes;
      fail("{}: {} does not match its checksum, so the file is altered between bytes {} and {}",
           path_.string(), entry.info.name, begin, begin + std::ssize(part));
    }
  }
}

const std::vector<std::byte>& ShardReader::cached_chunk(const Entry& entry, std::int64_t begin) {
  const std::int64_t number = entry.first_chunk + begin / kChunkBytes;
  CachedChunk& latest = cache_[0];
  if (latest.number != number) std::swap(latest, cache_[1]);
  if (latest.number != number) {
    latest.number.reset();
    latest.bytes.resize(static_cast<std::size_t>(std::min(kChunkBytes, entry.bytes - begin)));
    read_chunks(entry, begin, latest.bytes);
    latest.number = number;
  }
  return latest.bytes;
}

void ShardReader::read(const Entry& entry, std::int64_t offset, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const std::int64_t skipped = offset % kChunkBytes;
    std::int64_t count = std::min<std::int64_t>(std::ssize(bytes), kVisitBytes);
    if (offset + count < entry.bytes) count -= count % kChunkBytes;
    if (skipped == 0 && count > 0) {
      read_chunks(entry, offset, bytes.first(static_cast<std::size_t>(count)));
    } else {
      const std::vector<std::byte>& chunk = cached_chunk(entry, offset - skipped);
      count = std::min<std::int64_t>(std::ssize(bytes), std::ssize(chunk) - skipped);
      std::memcpy(bytes.data(), chunk.data() + skipped, static_cast<std::size_t>(count));
    }
    bytes = bytes.subspan(static_cast<std::size_t>(count));
    offset += count;
  }
}

void ShardReader::verify() {
  std::vector<const Entry*> in_order;
  in_order.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) in_order.push_back(&entry);
  std::ranges::sort(in_order, {}, &Entry::offset);
  std::vector<std::byte> buffer(kVisitBytes);
  for (const Entry* entry : in_order) {
    for (std::int64_t done = 0; done < entry->bytes; done += kVisitBytes) {
      const auto count = static_cast<std::size_t>(std::min(kVisitBytes, entry->bytes - done));
      read_chunks(*entry, done, std::span(buffer).first(count));
    }
  }
}

void ShardReader::close() {
  file_.reset();
  cache_ = {};
}

}  // namespace zerort::checkpoint
