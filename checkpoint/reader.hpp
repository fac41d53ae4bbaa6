#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "checkpoint/manifest.hpp"
#include "checkpoint/shard_file.hpp"

namespace zerort::checkpoint {

/// What a rank holds of a saved tensor: one slice of it, or of one rank's copy of it.
struct Selection {
  const SavedTensor* tensor = nullptr;
  std::size_t copy = 0;  ///< Its place among the parts, if the tensor is per rank.
  Slicing slicing;
  int slice = 0;

  /// Slices that are cut anew take the count of the saved slice in the like place.
  std::int64_t updates() const {
    const std::int64_t place = std::int64_t{slice} * tensor->slicing.slices / slicing.slices;
    return tensor->parts[tensor->per_rank ? copy : place].updates;
  }
};

/// Reads any range of any tensor in one checkpoint, however its ranks had shared them out. It opens
/// a file only when a range lies in it. Throws InputError, naming the file and the cause.
class Reader {
 public:
  /// Reads and checks the manifest.
  explicit Reader(std::filesystem::path checkpoint);

  const std::filesystem::path& path() const { return path_; }
  const Manifest& manifest() const { return manifest_; }
  /// By its name or by an alias. Null if there is none.
  const SavedTensor* find(std::string_view name) const;

  /// Fills a host view with elements from `first` on, converting among f32, bf16 and f16.
  void read(const Selection& selection, int field, std::int64_t first, const View& values);
  std::string shared_bytes() { return read_bytes(0, kSharedBytesName); }
  std::string rank_bytes(int rank) { return read_bytes(rank, kRankBytesName); }

  /// Checks that the files hold what the manifest says, without reading the tensors' values.
  void check_entries();
  /// Checks every byte of every file.
  void verify();

 private:
  ShardReader& shard(int file);
  void read_piece(const SavedTensor& tensor, const SavedPiece& piece, int field, std::int64_t first,
                  const View& values);
  void read_part(const SavedTensor& tensor, const SavedPart& part, int field, std::int64_t first,
                 const View& values);
  std::string read_bytes(int file, std::string_view name);

  std::filesystem::path path_;
  Manifest manifest_;
  std::map<std::string, std::size_t, std::less<>> names_;
  std::map<int, ShardReader> shards_;
  int open_files_ = 0;
};

}  // namespace zerort::checkpoint
