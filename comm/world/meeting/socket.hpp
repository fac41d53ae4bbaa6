// TCP for the meeting, and for nothing else.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "comm/transports/stopwatch.hpp"
#include "zerort/error.hpp"

namespace zerort {

struct HostPort {
  /// From "name:port" or "[::1]:port".
  static std::optional<HostPort> parse(std::string_view text);
  std::string text() const;
  /// Of a numeric address.
  bool is_loopback() const { return host.starts_with("127.") || host == "::1"; }

  std::string host;
  int port = 0;
};

class Deadline {
 public:
  /// One `within` another also ends with that, and keeps it running.
  explicit Deadline(Seconds allowed, Deadline* within = nullptr)
      : allowed_(allowed), within_(within) {}
  Seconds allowed() const { return allowed_; }
  Seconds elapsed() { return stopwatch_.elapsed() + blocked_; }
  bool passed() { return (within_ != nullptr && within_->passed()) || elapsed() >= allowed_; }
  /// Time in a call that blocked, which a Stopwatch would take for a suspension.
  void charge(Seconds blocked) {
    for (Deadline* each = this; each != nullptr; each = each->within_) each->blocked_ += blocked;
  }

 private:
  Seconds allowed_;
  Deadline* within_;
  Stopwatch stopwatch_;
  Seconds blocked_{};
};

/// A name that is unknown, or a peer that is absent, gone or silent. A later try may succeed.
struct SocketError : CommunicationError {
  using CommunicationError::CommunicationError;
};

/// No call waits beyond its deadline, but for the system's lookup of a name.
class Socket {
 public:
  static Socket connect(const HostPort& to, Deadline& deadline);
  /// On that address alone, and any free port for 0. Empty if the port is taken.
  static std::optional<Socket> listen(const HostPort& at, Deadline& deadline);

  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  int descriptor() const { return descriptor_; }
  HostPort local() const;
  HostPort remote() const;
  /// A connection that is waiting, if there is one.
  std::optional<Socket> accept() const;
  bool closed_by_peer() const;

  void write(std::span<const std::byte> bytes, Deadline& deadline) const;
  void read(std::span<std::byte> bytes, Deadline& deadline) const;
  /// As much as has arrived. Returns how much that is.
  std::size_t read_some(std::span<std::byte> bytes) const;

  template <class Plain>
  void write_value(const Plain& value, Deadline& deadline) const {
    write(std::as_bytes(std::span(&value, 1)), deadline);
  }
  template <class Plain>
  Plain read_value(Deadline& deadline) const {
    Plain value;
    read(std::as_writable_bytes(std::span(&value, 1)), deadline);
    return value;
  }

 private:
  explicit Socket(int descriptor);
  /// False if a short while has passed first.
  bool is_ready(short event, Deadline& deadline) const;

  int descriptor_;
};

}  // namespace zerort
