// Files, with errors that name them. What cannot be opened or read is bad input (InputError); what
// cannot be written is a failure at run time (Error).
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace zerort {

/// An open regular file. Reads may come from any number of threads.
class File {
 public:
  static File open(const std::filesystem::path& path);
  /// Replaces a file of that name.
  static File create(const std::filesystem::path& path);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  /// As it was opened, plus what has been appended.
  std::int64_t size() const { return size_; }

  /// Fills all of `bytes`, or throws.
  void read(std::int64_t offset, std::span<std::byte> bytes) const;
  /// The whole file, which may have `limit` bytes.
  std::string read_text(std::int64_t limit) const;
  /// Asks the system to start fetching a range.
  void prefetch(std::int64_t offset, std::int64_t bytes) const;

  void append(std::span<const std::byte> bytes);
  /// Returns once the contents are on the disk.
  void sync();

 private:
  File(std::filesystem::path path, int descriptor);

  std::filesystem::path path_;
  int descriptor_;
  std::int64_t size_ = 0;
  std::int64_t flushing_ = 0;  // The disk has been asked to write this much.
};

/// Returns once a directory's entries are on the disk.
void sync_directory(const std::filesystem::path& directory);

/// Renames, and returns once the new name is on the disk.
void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to);

/// A file that takes its name only when it is whole. Dropped before that, it leaves nothing.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void append(std::span<const std::byte> bytes) { draft_.append(bytes); }
  void commit();

 private:
  std::filesystem::path path_;
  File draft_;
  bool committed_ = false;
};

}  // namespace zerort
