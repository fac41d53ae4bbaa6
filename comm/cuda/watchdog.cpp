#include "comm/cuda/watchdog.hpp"

#include <fmt/core.h>
#include <pthread.h>

#include <algorithm>
#include <utility>

#include "comm/consensus.hpp"

namespace zerort {

Watchdog::Watchdog(Gpu& device, Links& links, Transport& transport,
                   std::shared_ptr<Transport> inquiry, const CollectiveLog* log)
    : device_(device),
      links_(links),
      transport_(transport),
      inquiry_(std::move(inquiry)),
      log_(log),
      thread_([this] { patrol(); }) {
  pthread_setname_np(thread_.native_handle(), "zerort watchdog");
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Watchdog::begin(const Tag& tag, Seconds timeout) {
  const std::lock_guard lock(mutex_);
  running_.push_back({tag, timeout});
}

void Watchdog::queued(Event done) {
  const std::lock_guard lock(mutex_);
  running_.back().done = std::move(done);
}

void Watchdog::fail(const std::string& cause) noexcept {
  std::call_once(failed_, [&] {
    // The alarm comes first: whoever the abort lets go must find it raised.
    device_.alarm().raise(log_ == nullptr ? cause : inquire(cause));
    transport_.report_error(device_.alarm().cause());
    transport_.cancel();
    links_.abort();
  });
}

void Watchdog::patrol() {
  constexpr std::chrono::milliseconds kInterval(50);
  std::optional<std::string> trouble;
  try {
    std::unique_lock lock(mutex_);
    while (!trouble && !wake_.wait_for(lock, kInterval, [&] { return stopping_; })) {
      trouble = find_trouble();
    }
  } catch (const CommunicationError& error) {
    trouble = error.what();
  }
  if (trouble) fail(*trouble);
}

std::optional<std::string> Watchdog::find_trouble() {
  if (device_.alarm().raised()) return device_.alarm().cause();
  if (log_ != nullptr && log_->failure()) return log_->failure();
  if (log_ != nullptr && inquiry_->summoned()) return "";
  const auto finished = [&](const Running& each) {
    return each.done && device_.happened(*each.done);
  };
  while (!running_.empty() && finished(running_.front())) running_.pop_front();
  if (running_.empty()) return std::nullopt;

  Running& oldest = running_.front();
  if (const std::optional<std::string> failure = links_.failure()) {
    return fmt::format("{} failed: {}", oldest.tag, *failure);
  }
  const Seconds now = stopwatch_.elapsed();
  if (std::optional<std::string> loss = transport_.lost_peer(oldest.tag)) {
    if (!oldest.peer_lost) oldest.peer_lost = now;
    if (now - *oldest.peer_lost > kLostPeerGrace) return loss;
  }
  if (!oldest.oldest_since) oldest.oldest_since = now;
  if (now - *oldest.oldest_since <= oldest.timeout) return std::nullopt;
  return fmt::format("{} did not finish on the GPU within {:g} s (zerort.timeout_seconds)",
                     oldest.tag, oldest.timeout.count());
}

std::string Watchdog::inquire(const std::string& cause) const {
  const Tag tag = "the inquiry into a failed collective";
  std::string found = cause;
  inquiry_->set_timeout(kLongestInquiry);
  inquiry_->summon();
  try {
    const std::vector<std::string> causes = Consensus(*inquiry_).gather_text(tag, cause);
    const auto first = std::ranges::find_if_not(causes, &std::string::empty);
    if (found.empty() && first != causes.end()) {
      const int rank = inquiry_->job_rank(static_cast<int>(first - causes.begin()));
      found = fmt::format("rank {}: {}", rank, *first);
    }
  } catch (const CommunicationError& absence) {
    if (cause.empty()) return absence.what();
    return transport_.lost_peer(tag) ? cause : fmt::format("{}; {}", cause, absence.what());
  }
  try {
    const std::optional<CollectiveLog::Lag> lag = log_->compare(*inquiry_);
    return lag ? fmt::format("{}; {}", found, lag->description) : found;
  } catch (const CommunicationError& out_of_step) {
    return out_of_step.what();
  }
}

}  // namespace zerort
