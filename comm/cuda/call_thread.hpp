#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

namespace zerort {

/// Makes calls that nothing can interrupt, so that whoever wants their results can stop waiting. A
/// call that is still running at the end is left behind, and must therefore own all that it uses.
class CallThread {
 public:
  CallThread();
  ~CallThread();
  CallThread(const CallThread&) = delete;
  CallThread& operator=(const CallThread&) = delete;

  /// After the earlier ones.
  std::future<void> start(std::function<void()> call);

 private:
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::packaged_task<void()>> calls;
    int unfinished = 0;
    bool closed = false;
  };

  static void serve(const std::shared_ptr<Queue>& queue);

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

}  // namespace zerort
