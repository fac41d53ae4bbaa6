#include "comm/transports/shm/channel.hpp"

#include <hwy/cache_control.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <thread>
#include <utility>

#include "base/fail.hpp"
#include "device/cpu/worker.hpp"

namespace zerort {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// The barrier is one word, so that breaking it and completing it exclude each other. Once it
// is broken, the arrivals' bits hold the rank that broke it.
constexpr std::uint32_t kArrivalBits = 0x0000FFFF;
constexpr std::uint32_t kGenerationBits = 0x7FFF0000;
constexpr std::uint32_t kNextGeneration = 0x00010000;
constexpr std::uint32_t kBrokenBit = 0x80000000;

constexpr int kSpins = 256;
/// Ranks drift this far apart within a round, and one that yields may lose its core for a whole
/// time slice.
constexpr auto kPauseFor = 100us;
constexpr auto kYieldFor = 500us;
/// A sleeping rank wakes to look for trouble, less often as its wait goes on.
constexpr Seconds kFirstNap = 20ms;

void sleep_while(std::atomic<std::uint32_t>& word, std::uint32_t value, Seconds longest) {
  const timespec nap{0, std::chrono::duration_cast<std::chrono::nanoseconds>(longest).count()};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &nap, nullptr, 0);
}

void wake_all(std::atomic<std::uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace

struct Channel::Shared {
  alignas(kAlignment) std::atomic<std::uint32_t> gate;
  std::atomic<std::uint32_t> sleepers;
  std::atomic<bool> any_left;
  std::atomic<bool> summoned;
};

struct Channel::Slot {
  std::atomic<std::uint64_t> arrivals;
  std::atomic<bool> leaving;
  std::atomic<bool> left;
  /// Why this rank broke the gate, or tried to.
  SharedText failure;
  Message messages[2];
};

std::int64_t Channel::create(Membership& membership, int size) {
  return membership.create_per_host(static_cast<std::int64_t>(sizeof(Shared) + size * sizeof(Slot)),
                                    size);
}

Channel::Channel(std::shared_ptr<Membership> membership, std::vector<int> members, int rank,
                 std::int64_t offset)
    : membership_(std::move(membership)),
      members_(std::move(members)),
      rank_(rank),
      memory_(membership_->hold_per_host(offset)),
      shared_(reinterpret_cast<Shared*>(memory_.data())),
      client_(Worker::client()) {
  membership_->deadlocks().add(*this);
}

Channel::~Channel() {
  membership_->deadlocks().remove(*this);
  slot(rank_).left = true;
  shared_->any_left = true;
  if (shared_->sleepers > 0) wake_all(shared_->gate);
}

void Channel::begin(const Tag& tag, std::uint64_t signature) {
  membership_->origin().check(tag);
  client_.store(Worker::client(), std::memory_order_relaxed);
  tag_ = &tag;
  signature_ = signature;
  first_meeting_ = true;
  if ((shared_->gate & kBrokenBit) != 0) throw_failure();
  if (slot(rank_).leaving) {
    break_off({});
    fail<CommunicationError>("{} was cancelled", tag);
  }
  char* text = outbox().tag;
  text[tag.copy(text, sizeof Message::tag - 1)] = '\0';
}

Message& Channel::outbox() const { return slot(rank_).messages[meetings_ % 2]; }

const Message& Channel::message(int rank) const { return slot(rank).messages[(meetings_ - 1) % 2]; }

void Channel::meet() {
  if (first_meeting_) outbox().signature = signature_;
  arrive_and_wait();
  if (std::exchange(first_meeting_, false)) check_signatures();
}

bool Channel::all_agree(bool vote) {
  outbox().vote = vote;
  meet();
  for (int rank = 0; rank < size(); ++rank) vote = vote && message(rank).vote;
  return vote;
}

std::optional<MeetingId> Channel::missed_meeting() const {
  const std::uint32_t gate = shared_->gate;
  // A generation is the number of meetings so far.
  const auto next =
      static_cast<std::uint32_t>(slot(rank_).arrivals * kNextGeneration) & kGenerationBits;
  if ((gate & kArrivalBits) == 0 || (gate & ~kArrivalBits) != next) return std::nullopt;
  return id_of(next);
}

void Channel::break_off(std::string_view cause) noexcept { break_gate(std::nullopt, cause); }

void Channel::cancel() noexcept {
  if (membership_->origin().forked()) return;
  slot(rank_).leaving = true;
  if (shared_->sleepers > 0) wake_all(shared_->gate);
}

void Channel::summon() noexcept { shared_->summoned = true; }

bool Channel::summoned() const { return shared_->summoned; }

Channel::Slot& Channel::slot(int rank) const { return reinterpret_cast<Slot*>(shared_ + 1)[rank]; }

void Channel::arrive_and_wait() {
  ++meetings_;
  std::uint32_t gate = shared_->gate;
  bool last = false;
  do {
    if ((gate & kBrokenBit) != 0) throw_failure();
    last = (gate & kArrivalBits) + 1 == members_.size();
  } while (!shared_->gate.compare_exchange_weak(
      gate, last ? (gate + kNextGeneration) & kGenerationBits : gate + 1));
  // Only now: a rank that stopped just short of the gate must count as late.
  slot(rank_).arrivals.store(meetings_, std::memory_order_relaxed);

  if (!last) return wait_for_others(gate & kGenerationBits);
  if (shared_->sleepers > 0) wake_all(shared_->gate);
}

void Channel::wait_for_others(std::uint32_t generation) {
  for (int i = 0; spin && i < kSpins; ++i) {
    if (passed(generation)) return;
    hwy::Pause();
  }
  const Clock::time_point start = Clock::now();
  Stopwatch stopwatch;
  while (!passed(generation)) {
    const Seconds waited = stopwatch.elapsed();
    if (waited >= kYieldFor) {
      sleep_until_passed(generation, stopwatch);
    } else if (spin && waited < kPauseFor) {
      hwy::Pause();
    } else {
      std::this_thread::yield();
    }
  }
  seconds_waiting_ = seconds_waiting_ + Seconds(Clock::now() - start).count();
}

void Channel::sleep_until_passed(std::uint32_t generation, Stopwatch& stopwatch) {
  DeadlockDetector::Wait wait(membership_->deadlocks(), id_of(generation), *tag_);
  while (!passed(generation)) {
    const Seconds waited = stopwatch.elapsed();
    // Only between operations: within one, a peer may be using this rank's memory.
    if (first_meeting_ && slot(rank_).leaving && break_gate(generation, {})) {
      fail<CommunicationError>("{} was cancelled", *tag_);
    }
    std::optional<std::string> trouble = wait.find_deadlock(waited);
    if (!trouble) trouble = find_trouble(waited);
    if (trouble && break_gate(generation, *trouble)) throw_failure();

    ++shared_->sleepers;
    const std::uint32_t gate = shared_->gate;
    if ((gate & ~kArrivalBits) == generation) {
      sleep_while(shared_->gate, gate, std::clamp(waited / 4, kFirstNap, Stopwatch::kLongestNap));
    }
    --shared_->sleepers;
  }
}

bool Channel::passed(std::uint32_t generation) const {
  const std::uint32_t gate = shared_->gate;
  if ((gate & kGenerationBits) != generation) return true;
  if ((gate & kBrokenBit) != 0) throw_failure();
  return false;
}

MeetingId Channel::id_of(std::uint32_t generation) const {
  const std::int64_t page = membership_->segment().offset_of(shared_) / Segment::kPage;
  return static_cast<MeetingId>(page) << 16 | generation / kNextGeneration;
}

bool Channel::break_gate(std::optional<std::uint32_t> generation, std::string_view cause) noexcept {
  std::uint32_t gate = shared_->gate;
  if ((gate & kBrokenBit) != 0) return false;
  slot(rank_).failure.write(cause);
  do {
    if ((gate & kBrokenBit) != 0) return false;
    if (generation && (gate & kGenerationBits) != *generation) return false;
  } while (
      !shared_->gate.compare_exchange_weak(gate, kBrokenBit | (gate & kGenerationBits) | rank_));
  wake_all(shared_->gate);
  return true;
}

std::optional<std::string> Channel::find_dead(const Tag& tag) const {
  if (!membership_->segment().any_died()) return std::nullopt;
  for (int rank = 0; rank < size(); ++rank) {
    if (member(rank).state == Member::State::died) return died_in(tag, suspect(rank));
  }
  return std::nullopt;
}

std::optional<std::string> Channel::find_lost(const Tag& tag) const {
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == rank_) continue;
    if (slot(rank).leaving || slot(rank).left) return left_during(tag, suspect(rank));
  }
  return find_dead(tag);
}

std::optional<std::string> Channel::find_trouble(Seconds waited) const {
  if (std::optional<std::string> death = find_dead(*tag_)) return death;
  // Every waiting rank comes here after every nap, so it must not look at every other.
  if (!shared_->any_left && waited < timeout) return std::nullopt;
  std::vector<Suspect> late;
  for (int rank = 0; rank < size(); ++rank) {
    if (slot(rank).arrivals >= meetings_) continue;
    if (slot(rank).left) return departure_of(rank);
    if (waited >= timeout) late.push_back(suspect(rank));
  }
  if (late.empty()) return std::nullopt;
  return late_for(*tag_, late, timeout.count());
}

std::string Channel::departure_of(int rank) const {
  // A rank leaves as its stack unwinds, and reports the cause only once it has caught it.
  const Member& peer = member(rank);
  for (int i = 0; i < 100 && peer.state == Member::State::present; ++i) {
    if (!peer.last_error.read().empty()) break;
    std::this_thread::sleep_for(2ms);
  }
  return left_during(*tag_, suspect(rank));
}

Suspect Channel::suspect(int rank) const {
  return {member(rank).job_rank, member(rank).last_error.read()};
}

void Channel::check_signatures() {
  for (int rank = 1; rank < size(); ++rank) {
    if (message(rank).signature == message(0).signature) continue;
    const std::string cause =
        out_of_step(suspect(0), message(0).tag, suspect(rank), message(rank).tag);
    break_off(cause);
    throw CommunicationError(cause);
  }
}

void Channel::throw_failure() const {
  membership_->self().failed_by_peer = true;
  const std::string cause = slot(static_cast<int>(shared_->gate & kArrivalBits)).failure.read();
  if (!cause.empty()) throw CommunicationError(cause);
  for (int rank = 0; rank < size(); ++rank) {
    if (rank != rank_ && slot(rank).leaving) throw CommunicationError(departure_of(rank));
  }
  fail<CommunicationError>("{} cannot run: an earlier operation failed or was cancelled", *tag_);
}

}  // namespace zerort
