#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

namespace zerort {

/// A thread that runs tasks in order. After one throws, the rest are dropped and every wait for
/// them throws the same.
class Worker {
 public:
  explicit Worker(const std::string& name);
  ~Worker();

  void push(std::function<void()> task);
  /// The number of tasks pushed so far.
  std::int64_t ticket() const;
  /// Whether wait_for() would return or throw at once.
  bool reached(std::int64_t ticket) const;
  /// Blocks until that many tasks have run.
  void wait_for(std::int64_t ticket) const;
  /// Lets the running task finish, and drops the others.
  void stop() noexcept;

 private:
  void serve();

  mutable std::mutex mutex_;
  std::condition_variable work_;
  mutable std::condition_variable progress_;
  std::deque<std::function<void()>> tasks_;
  std::int64_t pushed_ = 0;
  std::int64_t finished_ = 0;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace zerort
