// The hardware beneath every simulated GPU of a test program: memory, and queues of work.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "memory/extents.hpp"

namespace zerort::test {

/// Nothing runs until some thread waits. That thread then runs the queues of all ranks in a random
/// order of priority, and stops as soon as what it waits for is done. So work runs as late as it
/// may, and any two queues that no event orders will sooner or later run the wrong way round.
/// The memory can be touched only while work runs; at any other time that is a segmentation fault.
class Simulation {
 public:
  struct Work {
    std::function<void()> run;
    /// Null is always.
    std::function<bool()> ready;
  };
  struct Queue {
    std::string name;
    std::deque<Work> work;
    std::int64_t pushed = 0;
    std::int64_t finished = 0;
  };

  static Simulation& instance();

  void seed(std::uint64_t value);
  /// Filled with NaNs, now and again when it is given back.
  void* take_memory(std::int64_t bytes);
  void give_memory(void* data, std::int64_t bytes);
  bool holds(const void* address) const;

  /// It runs for as long as someone holds it.
  std::shared_ptr<Queue> add_queue(std::string name);
  void push(Queue& queue, Work work);
  /// How much the queue has been given.
  std::int64_t position(const Queue& queue);
  bool reached(const Queue& queue, std::int64_t position);
  /// Stops early if all the work that is left has to wait.
  void try_to_reach(const Queue& queue, std::int64_t position);
  void run_to(const Queue& queue, std::int64_t position);

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::int64_t kCapacity = std::int64_t{8} << 30;

  Simulation();
  void allow_access(std::int64_t from, std::int64_t to, bool allowed);
  void fill(void* data, std::int64_t bytes);
  bool run_one();

  std::byte* memory_;
  std::mutex mutex_;
  Extents free_;
  std::set<std::int64_t> ends_;  // Of what is taken.
  Clock::time_point stuck_until_;
  std::vector<std::weak_ptr<Queue>> queues_;  // By priority.
  std::mt19937_64 random_;
};

}  // namespace zerort::test
