#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "comm/collective_log.hpp"
#include "comm/cuda/links.hpp"
#include "comm/transport.hpp"
#include "device/cuda/gpu.hpp"

namespace zerort {

/// Ends collectives that a GPU would otherwise wait for without end. It needs a thread, because the
/// caller's may be inside a CUDA call of its own that is queued behind them.
///
/// Where the ranks keep logs, nobody has checked that they are in step. So a watchdog that finds
/// trouble first summons the others to an inquiry, which compares the logs and spreads the cause.
class Watchdog {
 public:
  static constexpr Seconds kLongestInquiry{5};

  /// `inquiry` is a group of the same ranks that nothing else uses. It and `log` are both set, or
  /// neither is.
  Watchdog(Gpu& device, Links& links, Transport& transport, std::shared_ptr<Transport> inquiry,
           const CollectiveLog* log);
  ~Watchdog();

  /// A collective is about to be queued, which may itself wait for peers. It is late `timeout`
  /// after those before it have finished.
  void begin(const Tag& tag, Seconds timeout);
  void queued(Event done);
  /// Raises the device's alarm, stops this rank's collectives and tells the other ranks why. An
  /// empty cause is that of a peer.
  void fail(const std::string& cause) noexcept;

 private:
  struct Running {
    Tag tag;
    Seconds timeout;
    std::optional<Event> done;
    std::optional<Seconds> oldest_since;
    std::optional<Seconds> peer_lost;
  };

  void patrol();
  std::optional<std::string> find_trouble();
  std::string inquire(const std::string& cause) const;

  Gpu& device_;
  Links& links_;
  Transport& transport_;
  std::shared_ptr<Transport> inquiry_;
  const CollectiveLog* log_;
  std::once_flag failed_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Running> running_;
  Stopwatch stopwatch_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace zerort
