#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace zerort {

/// Text in shared memory that one rank may rewrite while another reads it.
class SharedText {
 public:
  void write(std::string_view text) noexcept;
  std::string read() const;

 private:
  std::atomic<char> letters_[1024];
};

/// The same for a few numbers, none of which is zero. Those that do not fit are left out.
template <class Number, std::size_t kCapacity>
class SharedList {
 public:
  template <class Item, class Projection>
  void write(const std::vector<Item>& items, Projection number_of) noexcept {
    const std::size_t count = std::min(items.size(), kCapacity);
    for (std::size_t i = 0; i < count; ++i) numbers_[i] = std::invoke(number_of, items[i]);
    numbers_[count] = 0;
  }
  std::vector<Number> read() const {
    std::vector<Number> numbers;
    while (const Number number = numbers_[numbers.size()]) numbers.push_back(number);
    return numbers;
  }

 private:
  std::atomic<Number> numbers_[kCapacity + 1];
};

/// One meeting of one group, by a number that no other meeting on the host has at the time.
using MeetingId = std::uint64_t;

/// What a rank shows of its waits, so that a deadlock can be found: see deadlock.hpp.
struct Stall {
  static constexpr std::size_t kMostEntries = 64;

  SharedList<pid_t, kMostEntries> sleepers;
  /// Odd while the rank is stalled, and the next three say how.
  std::atomic<std::uint64_t> version;
  SharedList<MeetingId, kMostEntries> awaited;
  SharedList<MeetingId, kMostEntries> withheld;
  SharedText operation;
  /// Any rank may find a stall to be part of a deadlock, and write these two.
  std::atomic<std::uint64_t> judged_version;
  SharedText verdict;
};

/// Differs between any two processes of a host, even if their namespaces give them one number.
std::uint64_t process_identity();
/// Of this process's namespace of a kind such as "net".
std::uint64_t namespace_identity(std::string_view kind);

/// What the ranks of a host know of each other.
struct Member {
  enum class State : std::uint32_t { expected, present, left, died };

  std::atomic<State> state;
  std::atomic<std::uint64_t> process;
  /// Set when it fails only because another rank did, so that the launcher reports the other.
  std::atomic<bool> failed_by_peer;
  std::atomic<int> job_rank;
  cpu_set_t cores;
  SharedText last_error;
  Stall stall;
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

  /// Where a process holds a segment open.
  struct Address {
    pid_t process = 0;
    int descriptor = 0;
    std::uint64_t device = 0;
    std::uint64_t inode = 0;
  };

  static std::shared_ptr<Segment> create(int members);
  /// A launcher's: through this process's own copy of that descriptor if it has inherited one, and
  /// otherwise through /proc. Throws CommunicationError if the segment is not there.
  static std::shared_ptr<Segment> open(const Address& address);
  /// Takes over a descriptor. Null if it is not of the segment at `address`.
  static std::shared_ptr<Segment> adopt(int descriptor, const Address& address);
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  int descriptor() const { return descriptor_; }
  Address address() const;
  int members() const;
  Member& member(int index) const;
  /// Marks this process as the member's, until the process ends.
  void claim(int index) const;
  /// The other process that has claimed the member, as this one numbers it, while it lives.
  std::optional<pid_t> claimant(int index) const;
  /// Whether any member's process has ended without leaving, even by SIGKILL. Its state then says
  /// so. The members take turns to ask the system, so one may call this as often as it likes.
  bool any_died() const;

  bool contains(const void* address) const;
  std::int64_t offset_of(const void* address) const;
  std::byte* at(std::int64_t offset) const { return base_ + offset; }
  /// Where the group of all members has its channel; 0 until member 0 has made it.
  std::atomic<std::int64_t>& first_channel() const;

  /// Whole pages that nobody has used yet. Throws MemoryError, which names the limit, when there
  /// are too few.
  std::int64_t extend(std::int64_t bytes) const;
  /// Backs pages with memory now, so that a shortage is a MemoryError and not a later SIGBUS.
  void commit(std::int64_t offset, std::int64_t bytes) const;
  /// Gives pages back to the system. They read as zeros afterwards.
  void discard(std::int64_t offset, std::int64_t bytes) const noexcept;

 private:
  struct Header;

  explicit Segment(int descriptor) : descriptor_(descriptor) {}
  void map();
  [[noreturn]] void refuse(std::int64_t needed, std::int64_t capacity) const;
  bool holds_watched_lock() const;
  Header& header() const;

  int descriptor_;
  std::byte* base_ = nullptr;
  /// Of the mapping, which may be shorter than the file.
  std::int64_t bytes_ = 0;
};

}  // namespace zerort
