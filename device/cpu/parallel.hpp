// Sharing a kernel's work among threads, without changing its bits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/blocks.hpp"

namespace zerort {

/// Rounds to nearest and keeps denormals on this thread while it lives, whatever mode the caller
/// or another library has left there.
class StrictFloats {
 public:
  StrictFloats();
  ~StrictFloats();
  StrictFloats(const StrictFloats&) = delete;
  StrictFloats& operator=(const StrictFloats&) = delete;

 private:
  std::uint64_t saved_mode_;
};

/// Calls `body(context, thread, threads)` on each thread of an OpenMP team, under StrictFloats.
void run_team(int threads, void (*body)(const void*, int, int), const void* context);

/// Calls `body(task, begin, count)` so that every element of every task is covered once. `begin`
/// is at a block's start. A task is anything with a `count`.
template <class Tasks, class Body>
void for_each_range(const Tasks& tasks, int threads, const Body& body) {
  // Below this, waking a thread costs more than it saves.
  constexpr std::int64_t kLeastBlocksForThread = 128;
  std::int64_t blocks = 0;
  for (const auto& task : tasks) blocks += blocks_in(task.count);

  const auto share = [&](int thread, int team) {
    std::int64_t first = blocks * thread / team;
    std::int64_t last = blocks * (thread + 1) / team;
    for (const auto& task : tasks) {
      const std::int64_t begin = std::max<std::int64_t>(first, 0) * kBlock;
      const std::int64_t end = std::min(last * kBlock, task.count);
      if (begin < end) body(task, begin, end - begin);
      first -= blocks_in(task.count);
      last -= blocks_in(task.count);
    }
  };
  run_team(
      static_cast<int>(std::clamp<std::int64_t>(blocks / kLeastBlocksForThread, 1, threads)),
      [](const void* context, int thread, int team) {
        (*static_cast<decltype(&share)>(context))(thread, team);
      },
      &share);
}

}  // namespace zerort
