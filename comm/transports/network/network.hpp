// All that zerort needs of a library that carries bytes between hosts. Ranks are the job's. Any
// thread may call it, nothing blocks, and a failure is a CommunicationError.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "comm/transport.hpp"

namespace zerort {

/// A rank, and a tag under which it receives. Messages between two ranks under one tag keep their
/// order.
struct Address {
  int rank;
  int tag;
};

/// A rank that can no longer be reached, and the network's reason.
struct Loss {
  int rank;
  std::string reason;
};

/// Sends and receives in progress. A network may be unable to take one back, so they use only the
/// memory that this was opened with, which stays for as long as the network may use it.
class Transfers {
 public:
  virtual ~Transfers() = default;

  virtual void send(const void* data, std::int64_t bytes, Address to) = 0;
  /// Of at most `bytes`, from that rank under one of this rank's tags.
  virtual void receive(void* data, std::int64_t bytes, int from, int tag) = 0;
  /// Whether all have finished. The network may make progress only inside such calls.
  virtual bool test() = 0;
  /// The ranks whose messages have yet to come or go.
  virtual std::set<int> awaited() const = 0;
  /// One of those, if it is known to be lost. Where the launcher ends such a job, none ever is.
  virtual std::optional<Loss> find_loss(Seconds /*waited*/) { return std::nullopt; }

  /// Every few milliseconds it calls `watch` with a Stopwatch's time so far, and gives up if that
  /// returns false.
  bool wait(const std::function<bool(Seconds)>& watch);
};

/// Starts the library's own reduce-scatter of `count` elements for each rank of a group.
using NativeSum = std::function<void(const void* terms, void* result, DType type,
                                     std::int64_t count, Transfers&)>;

class Network {
 public:
  virtual ~Network() = default;

  virtual std::unique_ptr<Transfers> open(std::vector<std::shared_ptr<void>> memory) = 0;
  /// Takes a small message that has arrived under `tag`, if there is one, and returns its sender.
  virtual std::optional<int> poll(std::span<std::byte> message, int tag) = 0;
  virtual int tags() const = 0;
  /// Whether the program has shut the library down.
  virtual bool closed() const { return false; }
  /// Collective among `ranks`, and it may wait for them. Empty if the library has none.
  virtual NativeSum native_sum(std::span<const int> /*ranks*/) { return {}; }
};

}  // namespace zerort
