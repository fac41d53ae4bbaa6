#pragma once

#include <span>
#include <string>
#include <vector>

#include "comm/world/meeting/socket.hpp"

namespace zerort {

/// Where and how a job's ranks find each other. It is the same for them all.
struct MeetingTerms {
  HostPort place;
  /// Whether torchrun's store is known to be there, perhaps on another host than rank 0's.
  bool at_store = false;
  std::string job;
  std::string token;
  Seconds timeout{};
  std::string version;
};

/// A connection from every rank to rank 0, which lasts until the job has started.
/// Every failure is a CommunicationError.
class Meeting {
 public:
  /// Collective. When it returns, rank 0 has let go of the port.
  Meeting(const MeetingTerms& terms, int rank, int size);

  /// Collective.
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) const;
  /// Collective. An address of this host's that has served to reach the others.
  std::string ip_address() const;

 private:
  int rank_;
  int size_;
  Seconds timeout_;
  /// Rank 0 has one for each other rank, and those have one.
  std::vector<Socket> connections_;
};

}  // namespace zerort
