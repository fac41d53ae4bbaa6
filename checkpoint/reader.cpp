#include "checkpoint/reader.hpp"

#include <algorithm>
#include <utility>

#include "base/file_views.hpp"
#include "base/safetensors_header.hpp"

namespace zerort::checkpoint {

Reader::Reader(std::filesystem::path checkpoint) : path_(std::move(checkpoint)) {
  const File file = File::open(path_ / kManifestName);
  manifest_ = parse_manifest(file.read_text(kMostOwnJsonBytes), file.path().string());
  check_complete(manifest_, file.path().string());
  for (std::size_t i = 0; i < manifest_.tensors.size(); ++i) {
    names_.emplace(manifest_.tensors[i].name, i);
    for (const std::string& alias : manifest_.tensors[i].aliases) names_.emplace(alias, i);
  }
}

const SavedTensor* Reader::find(std::string_view name) const {
  const auto found = names_.find(name);
  return found == names_.end() ? nullptr : &manifest_.tensors[found->second];
}

ShardReader& Reader::shard(int file) {
  auto found = shards_.find(file);
  if (found != shards_.end() && found->second.is_open()) return found->second;
  // One rank may read what thousands wrote.
  if (++open_files_ > most_open_files()) {
    for (auto& [number, reader] : shards_) reader.close();
    open_files_ = 1;
  }
  const SavedFile& expected = manifest_.files.at(static_cast<std::size_t>(file));
  return shards_.try_emplace(file, path_ / file_name(file), expected).first->second;
}

void Reader::read_piece(const SavedTensor& tensor, const SavedPiece& piece, int field,
                        std::int64_t first, const View& values) {
  ShardReader& file = shard(piece.file);
  if (tensor.encoding(field).plain()) {
    const auto& entry = file.entry(tensor.entry(field, piece.first, piece.count));
    return read_converted(tensor.type, values,
                          [&](std::int64_t offset, std::span<std::byte> bytes) {
                            file.read(entry, bytes_of(tensor.type, first) + offset, bytes);
                          });
  }
  const std::int64_t skip = first % kBlock;
  const auto blocks_of = [&](int stored) {
    const Encoding encoding = tensor.encoding(stored);
    std::vector<std::byte> blocks(encoding.bytes(skip + values.elements()));
    file.read(file.entry(tensor.entry(stored, piece.first, piece.count)),
              encoding.bytes(first - skip), blocks);
    return blocks;
  };
  std::vector<std::byte> blocks = blocks_of(field);
  std::vector<std::byte> base;
  if (tensor.encoding(field).base()) base = blocks_of(base_of(field));
  Encoded{blocks.data(), tensor.encoding(field), base.data()}.decode(skip, values);
}

void Reader::read_part(const SavedTensor& tensor, const SavedPart& part, int field,
                       std::int64_t first, const View& values) {
  for (std::int64_t done = 0; done < values.elements();) {
    const SavedPiece& piece =
        *std::prev(std::ranges::upper_bound(part.pieces, first + done, {}, &SavedPiece::first));
    const std::int64_t skipped = first + done - piece.first;
    const std::int64_t count = std::min(piece.count - skipped, values.elements() - done);
    read_piece(tensor, piece, field, skipped, part_of(values, done, count));
    done += count;
  }
}

void Reader::read(const Selection& selection, int field, std::int64_t first, const View& values) {
  const SavedTensor& tensor = *selection.tensor;
  const Stretch wanted{selection.slice, first, values.elements()};
  reslice(tensor.shape, selection.slicing, wanted, tensor.slicing,
          [&](std::int64_t done, const Stretch& saved) {
            const SavedPart& part = tensor.parts[tensor.per_rank ? selection.copy : saved.slice];
            read_part(tensor, part, field, saved.first, part_of(values, done, saved.count));
          });
}

std::string Reader::read_bytes(int file, std::string_view name) {
  ShardReader& reader = shard(file);
  const ShardReader::Entry& entry = reader.entry(name, DType::u8);
  std::string bytes(static_cast<std::size_t>(entry.bytes), '\0');
  reader.read(entry, 0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void Reader::check_entries() {
  shard(0).entry(kSharedBytesName, DType::u8);
  for (int file = 0; file < std::ssize(manifest_.files); ++file) {
    shard(file).entry(kRankBytesName, DType::u8);
  }
  for (const SavedTensor& tensor : manifest_.tensors) {
    for (const SavedPart& part : tensor.parts) {
      for (const SavedPiece& piece : part.pieces) {
        for (const int field : tensor.stored_fields())
          shards_.at(piece.file).entry(tensor.entry(field, piece.first, piece.count));
      }
    }
  }
}

void Reader::verify() {
  check_entries();
  for (int file = 0; file < std::ssize(manifest_.files); ++file) shard(file).verify();
}

}  // namespace zerort::checkpoint
