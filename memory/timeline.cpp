#include "memory/timeline.hpp"

#include <algorithm>
#include <chrono>
#include <new>

namespace zerort {
namespace {

constexpr std::string_view kPhaseNames[] = {"start-up", "forward", "backward", "reduce", "update"};

std::int64_t steady_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

void Timeline::start(std::size_t capacity) {
  capacity_ = capacity;
  set_clock(0);
  on_ = true;
  add(Kind::phase, kPhaseNames[0], 0, 0);
}

void Timeline::stop() {
  const std::lock_guard lock(mutex_);
  on_ = false;
  entries_ = std::vector<Entry>();
}

std::int64_t Timeline::now() const { return steady_nanoseconds() - origin_; }

void Timeline::set_clock(std::int64_t time) { origin_ = steady_nanoseconds() - time; }

void Timeline::add(Kind kind, std::string_view name, std::int64_t time,
                   std::int64_t amount) noexcept {
  const std::lock_guard lock(mutex_);
  if (!on()) return;
  try {
    entries_.push_back({kind, number_of_this_thread(), std::string(name), time, amount});
    if (entries_.size() < capacity_) return;
  } catch (const std::bad_alloc&) {
    capacity_ = entries_.size();
  }
  filled_at_ = now();
  on_ = false;
}

Timeline::Recording Timeline::read() const {
  const std::lock_guard lock(mutex_);
  Recording recording{entries_, filled_at_.value_or(now()), filled_at_.has_value()};
  std::int64_t next_phase = recording.end;
  for (auto entry = recording.entries.rbegin(); entry != recording.entries.rend(); ++entry) {
    if (entry->kind != Kind::phase) continue;
    entry->amount = next_phase - entry->time;
    next_phase = entry->time;
  }
  return recording;
}

void Timeline::change_phase(Phase phase) {
  if (phase_.exchange(phase) == phase) return;
  add(Kind::phase, kPhaseNames[static_cast<std::size_t>(phase)], now(), 0);
}

int Timeline::number_of_this_thread() {
  const auto index = std::ranges::find(threads_, std::this_thread::get_id()) - threads_.begin();
  if (index == std::ssize(threads_)) threads_.push_back(std::this_thread::get_id());
  return static_cast<int>(index) + 1;
}

}  // namespace zerort
