#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "comm/transport.hpp"
#include "comm/transports/failures.hpp"
#include "comm/transports/shm/membership.hpp"

namespace zerort {

/// What a rank shows its peers at one meeting.
struct Message {
  static constexpr int kMostAddresses = 4096;
  /// Small enough to stay in a core's second cache between the write and the peers' reads.
  static constexpr std::int64_t kStagingBytes = 512 << 10;

  std::uint64_t signature;
  bool vote;
  char tag[247];
  /// Offsets in the segment; 0 is none.
  std::int64_t addresses[kMostAddresses];
  alignas(kAlignment) std::byte staging[kStagingBytes];
};

/// Where a group's ranks on one host meet.
///
/// A rank fills its outbox, meets the others, and may then read their messages until it comes to
/// the next meeting. Each rank alternates between two messages, so one barrier a round is enough.
/// A meeting succeeds on every rank or fails on every rank.
class Channel {
 public:
  /// Makes the memory for a channel of `size` ranks, which each of them then opens.
  static std::int64_t create(Membership& membership, int size);
  /// `members` are the ranks' indices in the segment.
  Channel(std::shared_ptr<Membership> membership, std::vector<int> members, int rank,
          std::int64_t offset);
  ~Channel();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  const std::vector<int>& members() const { return members_; }
  Member& member(int rank) const { return membership_->segment().member(members_[rank]); }
  const std::shared_ptr<Membership>& membership() const { return membership_; }

  /// Starts an operation, whose meetings follow. `tag` must outlive them.
  void begin(const Tag& tag, std::uint64_t signature);
  Message& outbox() const;
  void meet();
  /// A meeting at which all learn whether all voted yes.
  bool all_agree(bool vote);
  /// A rank's message at the last meeting.
  const Message& message(int rank) const;

  /// The thread for which the last operation ran. Any thread may ask.
  std::thread::id client() const { return client_; }
  /// The meeting that peers have come to and this rank has not. Any thread may ask.
  std::optional<MeetingId> missed_meeting() const;

  /// Fails this rank's and every peer's present and later meetings.
  void break_off(std::string_view cause) noexcept;
  /// What to say if a rank's process has ended.
  std::optional<std::string> find_dead(const Tag& tag) const;
  /// The same, or if it has left or cancelled.
  std::optional<std::string> find_lost(const Tag& tag) const;
  void cancel() noexcept;
  void summon() noexcept;
  bool summoned() const;
  Seconds time_waiting() const { return Seconds(seconds_waiting_.load()); }

  Seconds timeout = kDefaultTimeout;
  /// Spinning pays only where each rank has a core.
  bool spin = false;

 private:
  struct Shared;
  struct Slot;

  Slot& slot(int rank) const;
  void arrive_and_wait();
  void wait_for_others(std::uint32_t generation);
  void sleep_until_passed(std::uint32_t generation, Stopwatch& stopwatch);
  bool passed(std::uint32_t generation) const;
  MeetingId id_of(std::uint32_t generation) const;
  /// False if the gate is broken already, or has left `generation`.
  bool break_gate(std::optional<std::uint32_t> generation, std::string_view cause) noexcept;
  std::optional<std::string> find_trouble(Seconds waited) const;
  std::string departure_of(int rank) const;
  Suspect suspect(int rank) const;
  void check_signatures();
  [[noreturn]] void throw_failure() const;

  std::shared_ptr<Membership> membership_;
  std::vector<int> members_;
  int rank_;
  Buffer memory_;
  Shared* shared_;
  const Tag* tag_ = nullptr;
  std::uint64_t signature_ = 0;
  std::uint64_t meetings_ = 0;
  bool first_meeting_ = false;
  std::atomic<std::thread::id> client_;
  std::atomic<double> seconds_waiting_ = 0;
};

}  // namespace zerort
