#include "comm/cuda/call_thread.hpp"

#include <pthread.h>

#include <utility>

namespace zerort {

CallThread::CallThread() : thread_(serve, queue_) {
  pthread_setname_np(thread_.native_handle(), "zerort nccl");
}

CallThread::~CallThread() {
  std::unique_lock lock(queue_->mutex);
  queue_->closed = true;
  const bool idle = queue_->unfinished == 0;
  lock.unlock();
  queue_->changed.notify_one();
  idle ? thread_.join() : thread_.detach();
}

std::future<void> CallThread::start(std::function<void()> call) {
  // It counts itself out before its future is ready, so a thread whose result is known is joined.
  std::packaged_task<void()> task([&queue = *queue_, call = std::move(call)] {
    const auto count_out = [](Queue* own) {
      const std::lock_guard lock(own->mutex);
      --own->unfinished;
    };
    const std::unique_ptr<Queue, decltype(count_out)> running(&queue, count_out);
    call();
  });
  std::future<void> result = task.get_future();
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->calls.push_back(std::move(task));
    ++queue_->unfinished;
  }
  queue_->changed.notify_one();
  return result;
}

void CallThread::serve(const std::shared_ptr<Queue>& queue) {
  while (true) {
    std::unique_lock lock(queue->mutex);
    queue->changed.wait(lock, [&] { return queue->closed || !queue->calls.empty(); });
    if (queue->closed) return;
    std::packaged_task<void()> call = std::move(queue->calls.front());
    queue->calls.pop_front();
    lock.unlock();
    call();
  }
}

}  // namespace zerort
