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

/// Bytes between GPUs. Those between two ranks are matched in order.
struct Transfer {
  enum class Kind : std::uint8_t { send, receive, broadcast };

  Kind kind;
  int peer;  ///< Of a broadcast, which is in place, the root.
  void* data;
  std::int64_t bytes;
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
