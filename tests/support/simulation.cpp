#include "tests/support/simulation.hpp"

#include <sys/mman.h>
#include <unistd.h>
#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, bytes) static_cast<void>(bytes)
#define ASAN_UNPOISON_MEMORY_REGION(data, bytes) static_cast<void>(bytes)
#endif

#include <algorithm>
#include <cstring>
#include <thread>

#include "base/blocks.hpp"
#include "base/fail.hpp"
#include "device/cpu/parallel.hpp"

namespace zerort::test {
namespace {

/// With a gap after it, which AddressSanitizer guards.
std::int64_t spaced(std::int64_t bytes) { return round_up(bytes, kAlignment) + kAlignment; }

}  // namespace

Simulation& Simulation::instance() {
  static Simulation simulation;
  return simulation;
}

Simulation::Simulation()
    : memory_(static_cast<std::byte*>(mmap(nullptr, kCapacity, PROT_NONE,
                                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  if (memory_ == MAP_FAILED) fail_errno("the simulated GPU has no memory");
  free_.give(0, kCapacity);
}

void Simulation::seed(std::uint64_t value) {
  const std::lock_guard lock(mutex_);
  random_.seed(value);
}

void* Simulation::take_memory(std::int64_t bytes) {
  const std::lock_guard lock(mutex_);
  const std::optional<std::int64_t> offset = free_.take(spaced(bytes));
  if (!offset) fail<MemoryError>("the simulation has no more memory");
  ends_.insert(*offset + spaced(bytes));
  std::byte* data = memory_ + *offset;
  ASAN_POISON_MEMORY_REGION(data, spaced(bytes));
  ASAN_UNPOISON_MEMORY_REGION(data, bytes);
  fill(data, bytes);
  return data;
}

void Simulation::give_memory(void* data, std::int64_t bytes) {
  const std::lock_guard lock(mutex_);
  fill(data, bytes);
  ASAN_POISON_MEMORY_REGION(data, bytes);
  const std::int64_t offset = static_cast<std::byte*>(data) - memory_;
  free_.give(offset, spaced(bytes));
  ends_.erase(offset + spaced(bytes));
}

bool Simulation::holds(const void* address) const {
  return std::greater_equal<const void*>()(address, memory_) &&
         std::less<const void*>()(address, memory_ + kCapacity);
}

std::shared_ptr<Simulation::Queue> Simulation::add_queue(std::string name) {
  const std::lock_guard lock(mutex_);
  std::erase_if(queues_, [](const auto& queue) { return queue.expired(); });
  auto queue = std::make_shared<Queue>();
  queue->name = std::move(name);
  queues_.push_back(queue);
  return queue;
}

void Simulation::push(Queue& queue, Work work) {
  const std::lock_guard lock(mutex_);
  queue.work.push_back(std::move(work));
  ++queue.pushed;
  stuck_until_ = {};
}

std::int64_t Simulation::position(const Queue& queue) {
  const std::lock_guard lock(mutex_);
  return queue.pushed;
}

bool Simulation::reached(const Queue& queue, std::int64_t position) {
  const std::lock_guard lock(mutex_);
  return queue.finished >= position;
}

void Simulation::try_to_reach(const Queue& queue, std::int64_t position) {
  constexpr int kWorkBetweenShuffles = 16;
  const StrictFloats strict;
  const std::lock_guard lock(mutex_);
  if (queue.finished >= position || Clock::now() < stuck_until_) return;
  const std::int64_t used = ends_.empty() ? 0 : *ends_.rbegin();
  std::ranges::shuffle(queues_, random_);
  allow_access(0, used, true);
  while (queue.finished < position && run_one()) {
    if (random_() % kWorkBetweenShuffles == 0) std::ranges::shuffle(queues_, random_);
  }
  allow_access(0, used, false);
  // Changing the access is slow, so nobody tries again until there is new work or, maybe, an alarm.
  if (queue.finished < position) stuck_until_ = Clock::now() + std::chrono::milliseconds(5);
}

void Simulation::run_to(const Queue& queue, std::int64_t position) {
  for (try_to_reach(queue, position); !reached(queue, position); try_to_reach(queue, position)) {
    // A peer has yet to queue its part, or an alarm has yet to be raised.
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

void Simulation::allow_access(std::int64_t from, std::int64_t to, bool allowed) {
  from -= from % getpagesize();
  if (mprotect(memory_ + from, to - from, allowed ? PROT_READ | PROT_WRITE : PROT_NONE) != 0) {
    std::abort();
  }
}

void Simulation::fill(void* data, std::int64_t bytes) {
  const std::int64_t offset = static_cast<std::byte*>(data) - memory_;
  allow_access(offset, offset + bytes, true);
  std::memset(data, 0xFF, bytes);
  allow_access(offset, offset + bytes, false);
}

bool Simulation::run_one() {
  for (const std::weak_ptr<Queue>& each : queues_) {
    const std::shared_ptr<Queue> queue = each.lock();
    if (!queue || queue->work.empty()) continue;
    const Work& work = queue->work.front();
    if (work.ready && !work.ready()) continue;
    if (work.run) work.run();
    queue->work.pop_front();
    ++queue->finished;
    return true;
  }
  return false;
}

}  // namespace zerort::test
