#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace zerort {

/// Where a rank is in its step. A phase lasts until the next begins, the caller's own work
/// included.
enum class Phase : std::uint8_t { start_up, forward, backward, reduce, update };

/// What one rank did and held, and when. While it is off, each call costs one load and a branch.
/// Any thread may add to it.
class Timeline {
 public:
  enum class Kind : std::uint8_t { phase, forward, backward, hook, collective, wait, memory };

  struct Entry {
    Kind kind;
    /// Numbered from 1 as they first appear.
    int thread;
    std::string name;
    /// In nanoseconds.
    std::int64_t time;
    /// Bytes for memory, and otherwise how long it lasted.
    std::int64_t amount;
  };

  struct Recording {
    std::vector<Entry> entries;
    std::int64_t end = 0;
    /// It ran out of room, and ends there.
    bool full = false;
  };

  /// Records its own lifetime. `name` must outlive it.
  class Span {
   public:
    Span(Timeline& timeline, Kind kind, std::string_view name)
        : timeline_(timeline.on() ? &timeline : nullptr),
          kind_(kind),
          name_(name),
          start_(timeline_ != nullptr ? timeline.now() : 0) {}
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span() {
      if (timeline_ != nullptr) timeline_->add(kind_, name_, start_, timeline_->now() - start_);
    }

    std::int64_t start() const { return start_; }

   private:
    Timeline* timeline_;
    Kind kind_;
    std::string_view name_;
    std::int64_t start_;
  };

  /// Starts the clock, with room for so many entries.
  void start(std::size_t capacity);
  /// Ends the recording, and frees it.
  void stop();
  bool on() const { return on_.load(std::memory_order_relaxed); }

  std::int64_t now() const;
  void set_clock(std::int64_t time);

  void enter(Phase phase) {
    if (on()) change_phase(phase);
  }
  void sample(std::string_view label, std::int64_t bytes) {
    if (on()) add(Kind::memory, label, now(), bytes);
  }
  void add(Kind kind, std::string_view name, std::int64_t time, std::int64_t amount) noexcept;

  /// All so far.
  Recording read() const;

 private:
  void change_phase(Phase phase);
  int number_of_this_thread();

  std::atomic<bool> on_ = false;
  std::atomic<std::int64_t> origin_ = 0;

  mutable std::mutex mutex_;
  std::size_t capacity_ = 0;
  std::vector<Entry> entries_;
  std::vector<std::thread::id> threads_;
  std::atomic<Phase> phase_ = Phase::start_up;
  std::optional<std::int64_t> filled_at_;
};

}  // namespace zerort
