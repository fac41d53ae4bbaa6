#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "comm/pieces.hpp"

namespace zerort {

/// A rank that has done its part may leave a moment before its peers are done too.
inline constexpr std::chrono::seconds kLostPeerGrace(2);

/// One call of NCCL's. Sends and receives between two ranks are matched in order, and the others
/// among all ranks.
struct Transfer {
  /// The last two work in place.
  enum class Kind : std::uint8_t { send, receive, broadcast, all_gather };

  bool is_collective() const { return kind == Kind::broadcast || kind == Kind::all_gather; }

  Kind kind;
  int peer;  ///< Of a broadcast, the root.
  void* data;
  std::int64_t bytes;  ///< Of an all-gather, each rank's.
};

/// What joins a group's GPUs wherever they are: NCCL, or the tests' stand-in for it.
class Links {
 public:
  virtual ~Links() = default;

  // When these return, their work is on the stream. They throw CommunicationError.

  /// Runs all the transfers at once.
  virtual void transfer(std::span<const Transfer> transfers, Stream stream) = 0;
  virtual void reduce(const NativeReduce& reduce, Stream stream) = 0;

  // Any thread may call these at any time.

  /// What has gone wrong in the background.
  virtual std::optional<std::string> failure() = 0;
  /// Ends the work that waits for peers, and refuses more.
  virtual void abort() noexcept = 0;
};

}  // namespace zerort
