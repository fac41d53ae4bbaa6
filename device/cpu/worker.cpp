#include "device/cpu/worker.hpp"

#include <pthread.h>

#include <utility>

#include "zerort/error.hpp"

namespace zerort {

Worker::Worker(const std::string& name) : thread_([this] { serve(); }) {
  constexpr std::size_t kLongestThreadName = 15;
  pthread_setname_np(thread_.native_handle(), name.substr(0, kLongestThreadName).c_str());
}

Worker::~Worker() { stop(); }

void Worker::push(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    tasks_.push_back(std::move(task));
    ++pushed_;
  }
  work_.notify_one();
}

std::int64_t Worker::ticket() const {
  const std::lock_guard lock(mutex_);
  return pushed_;
}

bool Worker::reached(std::int64_t ticket) const {
  const std::lock_guard lock(mutex_);
  return finished_ >= ticket || failure_;
}

void Worker::wait_for(std::int64_t ticket) const {
  std::unique_lock lock(mutex_);
  progress_.wait(lock, [&] { return finished_ >= ticket || failure_; });
  if (finished_ < ticket) std::rethrow_exception(failure_);
}

void Worker::stop() noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::make_exception_ptr(Error("the stream has been shut down"));
  }
  work_.notify_one();
  progress_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Worker::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_.wait(lock, [&] { return !tasks_.empty() || failure_; });
    if (failure_) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exception_ptr failure;
    try {
      std::exchange(task, nullptr)();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    if (failure) {
      failure_ = failure;
    } else {
      ++finished_;
    }
    progress_.notify_all();
  }
}

}  // namespace zerort
