#pragma once

#include <vector>

#include "comm/world/meeting/protocol.hpp"
#include "comm/world/meeting/socket.hpp"

namespace zerort {

inline constexpr Seconds kWarnOfWaitAfter{30};

/// Rank 0's side of a meeting, until every rank whose greeting agrees with `own` has come. Returns
/// the connections to ranks 1 and up. Whatever else connects is turned away, with a warning.
std::vector<Socket> admit_ranks(Socket listener, const Greeting& own, Deadline& deadline);

/// To each that can still hear it. It does not wait.
void tell_ranks(const std::vector<Socket>& ranks, const Verdict& verdict);

}  // namespace zerort
