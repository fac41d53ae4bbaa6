#include "comm/transports/shm/deadlock.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <utility>

#include "comm/transports/failures.hpp"
#include "comm/transports/shm/channel.hpp"
#include "device/cpu/worker.hpp"

namespace zerort {
namespace {

constexpr Seconds kLookEvery{0.25};
constexpr Seconds kStalledAfter{2};

/// The system calls in which idle pools, the helpers of MPI and CUDA, and the lifeline are parked.
constexpr long kParkingCalls[] = {
    SYS_futex,     SYS_ppoll,  SYS_pselect6,   SYS_epoll_pwait, SYS_rt_sigtimedwait, SYS_fcntl,
#ifdef SYS_poll
    SYS_poll,      SYS_select, SYS_epoll_wait,
#endif
#ifdef __SANITIZE_THREAD__
    SYS_nanosleep,  // The sanitizer's own thread. The C library sleeps with another call.
#endif
};

/// Whether any thread of this process computes, reads, writes or sleeps for a set time, apart from
/// those in meetings. One that cannot be inspected counts too.
bool any_thread_at_work(const Segment& segment) {
  const std::uint64_t process = process_identity();
  std::set<std::string> in_meetings;
  for (int index = 0; index < segment.members(); ++index) {
    const Member& member = segment.member(index);
    if (member.process != process) continue;
    for (const pid_t thread : member.stall.sleepers.read())
      in_meetings.insert(std::to_string(thread));
  }
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end; task != end;
       task.increment(error)) {
    if (in_meetings.contains(task->path().filename())) continue;
    long call = 0;
    std::array<std::string, 4> arguments;
    std::ifstream state(task->path() / "syscall");
    if (!(state >> call)) return true;  // It says "running".
    for (std::string& argument : arguments) state >> argument;
    if (call == SYS_futex && arguments.back() != "0x0") return true;  // It has a timeout.
    if (std::ranges::count(kParkingCalls, call) == 0) return true;
  }
  return static_cast<bool>(error);
}

struct StalledRank {
  Member* member;
  std::uint64_t version;
  std::vector<MeetingId> awaited;
  std::vector<MeetingId> withheld;
  std::string operation;
};

std::vector<StalledRank> read_stalls(const Segment& segment) {
  std::vector<StalledRank> ranks;
  for (int index = 0; index < segment.members(); ++index) {
    Member& member = segment.member(index);
    const Stall& stall = member.stall;
    const std::uint64_t version = stall.version;
    if (version % 2 == 0) continue;
    ranks.push_back(
        {&member, version, stall.awaited.read(), stall.withheld.read(), stall.operation.read()});
  }
  return ranks;
}

/// Gives every deadlocked rank a verdict, so that all of them fail and not only the first to look.
void judge_stalls(const Segment& segment) {
  std::vector<StalledRank> ranks = read_stalls(segment);
  // A rank that may go on may also come to the meetings that it withholds, and so free others.
  std::map<MeetingId, std::size_t> withholder;
  const auto may_go_on = [&](const StalledRank& rank) {
    return std::ranges::any_of(rank.awaited,
                               [&](MeetingId id) { return !withholder.contains(id); });
  };
  do {
    withholder.clear();
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      for (const MeetingId id : ranks[i].withheld) withholder.try_emplace(id, i);
    }
  } while (std::erase_if(ranks, may_go_on) > 0);

  // What was read holds together only if none of it has changed since.
  for (const StalledRank& rank : ranks) {
    if (rank.member->stall.version != rank.version) return;
  }
  const auto suspect = [](const StalledRank& rank) {
    return Suspect{rank.member->job_rank, rank.member->last_error.read()};
  };
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const std::size_t other = withholder.at(ranks[i].awaited.front());
    const StalledRank& first = ranks[std::min(i, other)];
    const StalledRank& second = ranks[std::max(i, other)];
    Stall& stall = ranks[i].member->stall;
    stall.verdict.write(
        deadlocked(suspect(first), first.operation, suspect(second), second.operation));
    stall.judged_version = ranks[i].version;
  }
}

}  // namespace

DeadlockDetector::Wait::Wait(DeadlockDetector& detector, MeetingId meeting, const Tag& tag)
    : detector_(detector), meeting_(meeting), tag_(tag), thread_(gettid()) {
  const std::lock_guard lock(detector_.mutex_);
  detector_.waits_.push_back(this);
  detector_.note_change();
  first_version_ = detector_.stall_.version;
}

DeadlockDetector::Wait::~Wait() {
  const std::lock_guard lock(detector_.mutex_);
  std::erase(detector_.waits_, this);
  detector_.note_change();
}

std::optional<std::string> DeadlockDetector::Wait::find_deadlock(Seconds waited) {
  if (waited - last_look_ >= kLookEvery) {
    last_look_ = waited;
    detector_.look(*this, waited);
  }
  if (detector_.stall_.judged_version <= first_version_) return std::nullopt;
  return detector_.stall_.verdict.read();
}

void DeadlockDetector::add(const Channel& channel) {
  const std::lock_guard lock(mutex_);
  channels_.push_back(&channel);
}

void DeadlockDetector::remove(const Channel& channel) {
  const std::lock_guard lock(mutex_);
  std::erase(channels_, &channel);
  note_change();
}

// Ranks that merely wait for a slow one withhold nothing, so they make no system call here.
void DeadlockDetector::look(Wait& wait, Seconds waited) {
  const std::lock_guard lock(mutex_);
  wait.held_up_ = Worker::held_up();
  std::vector<MeetingId> withheld = find_withheld();
  if (withheld.empty() || waits_.size() > Stall::kMostEntries || any_thread_at_work(segment_)) {
    return note_change();
  }
  if (!wait.calm_since_) wait.calm_since_ = waited;
  if (waited - *wait.calm_since_ < kStalledAfter) return;
  if (withheld != withheld_) publish(std::move(withheld));
  judge_stalls(segment_);
}

std::vector<MeetingId> DeadlockDetector::find_withheld() const {
  std::vector<MeetingId> withheld;
  for (const Channel* channel : channels_) {
    const std::optional<MeetingId> missed = channel->missed_meeting();
    const auto holds_up_client = [&](const Wait* wait) {
      return std::ranges::count(wait->held_up_, channel->client()) > 0;
    };
    if (missed && std::ranges::any_of(waits_, holds_up_client)) withheld.push_back(*missed);
  }
  return withheld;
}

void DeadlockDetector::note_change() {
  retract();
  for (Wait* wait : waits_) wait->calm_since_.reset();
  stall_.sleepers.write(waits_, &Wait::thread_);
}

void DeadlockDetector::retract() {
  if (!withheld_.empty()) ++stall_.version;
  withheld_.clear();
}

void DeadlockDetector::publish(std::vector<MeetingId> withheld) {
  retract();
  // First the wait that the program is in, rather than one that runs in the background.
  std::ranges::stable_partition(waits_, [&](const Wait* wait) {
    return std::ranges::any_of(channels_, [&](const Channel* channel) {
      return std::ranges::count(wait->held_up_, channel->client()) > 0;
    });
  });
  withheld_ = std::move(withheld);
  stall_.awaited.write(waits_, &Wait::meeting_);
  stall_.withheld.write(withheld_, std::identity());
  stall_.operation.write(waits_.front()->tag_);
  ++stall_.version;
}

}  // namespace zerort
