#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "base/origin.hpp"
#include "comm/cuda/watchdog.hpp"

namespace zerort {

/// The one order in which a group's GPUs, and any part of the group, use their links.
///
/// NCCL's kernels wait for their peers, so two that may start in either order can deadlock. Here
/// each starts after the last has ended, whatever their streams. That holds among all the
/// sequences that share `links_free`.
class Sequence {
 public:
  /// Collective. One rank alone has no links, and `log` is as for Connect.
  Sequence(Gpu& device, std::shared_ptr<Transport> transport, std::unique_ptr<Links> links,
           std::shared_ptr<CollectiveLog> log, std::shared_ptr<Event> links_free);

  Gpu& device() const { return device_; }
  Transport& transport() const { return *transport_; }

  /// Collective. Notes a collective in the log, or else checks that all ranks have come to it.
  void announce(const Tag& tag, std::uint64_t signature);
  /// Has `work` queue a collective on `stream` after `previous`, which becomes its end. If it fails
  /// or never ends, the whole group fails.
  void issue(const Tag& tag, Stream stream, Event& previous, const std::function<void()>& work);
  /// Among two ranks or more. Fails the whole group, and returns the cause that the watchdogs find.
  std::string break_off(const std::string& cause);

  // For the work, as in Links.
  void transfer(std::span<const Transfer> transfers, Stream stream);
  void reduce(const NativeReduce& reduce, Stream stream);

 private:
  void fail_together(const std::function<void()>& call);
  std::int64_t network_bytes(const Transfer& transfer) const;

  Origin origin_;
  Gpu& device_;
  std::shared_ptr<Transport> transport_;
  std::unique_ptr<Links> links_;
  std::shared_ptr<CollectiveLog> log_;
  std::shared_ptr<Event> links_free_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace zerort
