#pragma once

#include <sched.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace zerort {

/// Text in shared memory that one rank may rewrite while another reads it.
class SharedText {
 public:
  void write(std::string_view text) noexcept;
  std::string read() const;

 private:
  std::atomic<char> letters_[1024];
};

/// What the ranks of a host know of each other.
struct Member {
  enum class State : std::uint32_t { expected, present, left, died };

  std::atomic<State> state;
  std::atomic<int> process;
  /// Set when it fails only because another rank did, so that the launcher reports the other.
  std::atomic<bool> failed_by_peer;
  std::atomic<int> job_rank;
  cpu_set_t cores;
  SharedText last_error;
};

/// All the shared memory of a host's ranks: one anonymous file, which each process maps once.
///
/// The file is sparse and far larger than what is in use, so ranks can allocate from it without
/// their peers mapping anything new. It has no name, so it vanishes with its last process however
/// that ends, and the size of /dev/shm does not limit it.
class Segment {
 public:
  /// Each then still has room for a block of any type in a staging area.
  static constexpr int kMostMembers = 256;
  static constexpr std::int64_t kPage = 4096;

  static std::shared_ptr<Segment> create(int members);
  /// Takes over a descriptor of another process's segment. Throws CommunicationError if it is not.
  static std::shared_ptr<Segment> adopt(int descriptor);
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  int descriptor() const { return descriptor_; }
  int members() const;
  Member& member(int index) const;
  /// Marks this process as the member's, until the process ends.
  void claim(int index) const;
  /// The other process that has claimed the member, as this one numbers it, while it lives.
  std::optional<pid_t> claimant(int index) const;
  /// Whether the member's process has ended, even by SIGKILL.
  bool died(int index) const;

  bool contains(const void* address) const;
  std::int64_t offset_of(const void* address) const;
  std::byte* at(std::int64_t offset) const { return base_ + offset; }
  /// Where the group of all members has its channel; 0 until member 0 has made it.
  std::atomic<std::int64_t>& first_channel() const;

  /// Whole pages that nobody has used yet. Throws MemoryError when the file is used up.
  std::int64_t extend(std::int64_t bytes) const;
  /// Backs pages with memory now, so that a shortage is a MemoryError and not a later SIGBUS.
  void commit(std::int64_t offset, std::int64_t bytes) const;
  /// Gives pages back to the system. They read as zeros afterwards.
  void discard(std::int64_t offset, std::int64_t bytes) const noexcept;

 private:
  struct Header;

  explicit Segment(int descriptor) : descriptor_(descriptor) {}
  bool map(std::int64_t bytes);
  bool holds_watched_lock() const;
  Header& header() const;

  int descriptor_;
  std::byte* base_ = nullptr;
  std::int64_t bytes_ = 0;
};

}  // namespace zerort
