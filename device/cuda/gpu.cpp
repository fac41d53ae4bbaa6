#include "device/cuda/gpu.hpp"

#include <atomic>

namespace zerort {

Alarm::Alarm(Buffer word) : word_(std::move(word)) { *this->word() = 0; }

void Alarm::raise(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (cause_.empty()) cause_ = cause;
  std::atomic_ref(*word()).store(1);
}

bool Alarm::raised() const { return std::atomic_ref(*word()).load() != 0; }

std::string Alarm::cause() const {
  const std::lock_guard lock(mutex_);
  if (!cause_.empty()) return cause_;
  return "a kernel gave up waiting for another rank's GPU (zerort.timeout_seconds)";
}

void Alarm::check() const {
  if (raised()) throw CommunicationError(cause());
}

}  // namespace zerort
