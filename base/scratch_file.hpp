#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "base/origin.hpp"

namespace zerort {

/// What direct I/O needs offsets, sizes and addresses to be multiples of.
inline constexpr std::int64_t kDiskPage = 4096;

/// Whole pages of a file, and the memory that they go to or come from.
struct Pages {
  std::int64_t offset;
  std::span<std::byte> memory;
  bool to_file;
};

/// A file of a fixed size that starts as zeros. It has no name, so nobody else finds it, and it
/// goes with the process however that ends. It bypasses the page cache where its file system can.
/// Any thread may use it. What fails throws Error.
class ScratchFile {
 public:
  /// Reserves the space, or throws MemoryError.
  ScratchFile(const std::filesystem::path& directory, std::int64_t bytes);
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  int descriptor() const { return descriptor_; }

  void transfer(Pages pages) const;
  // With any alignment, by way of a buffer.
  void read(std::int64_t offset, std::span<std::byte> bytes) const;
  void write(std::int64_t offset, std::span<const std::byte> bytes) const;

 private:
  Origin origin_;
  std::string directory_;
  int descriptor_;
};

}  // namespace zerort
