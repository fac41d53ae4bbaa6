#include "comm/world/meeting/meeting.hpp"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <thread>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "comm/world/meeting/admission.hpp"
#include "comm/world/meeting/torch_store.hpp"

namespace zerort {
namespace {

/// For an answer that rank 0 or a store gives at once.
constexpr Seconds kPromptAnswer{10};

/// Without TORCHELASTIC_RESTART_COUNT, which differs between hosts once torchrun has restarted one
/// for its failure and the others for the change. A rank that reads an old address asks again.
std::string meeting_key(const MeetingTerms& terms) {
  return fmt::format("{}{:0{}x}", kMeetingKey, XXH3_64bits(terms.job.data(), terms.job.size()),
                     kJobDigits);
}

/// Hosts start at different times, and a pod's name may be unknown for a while after it has.
template <class Attempt>
Socket keep_trying(const MeetingTerms& terms, int rank, Deadline& deadline,
                   const Attempt& attempt) {
  for (bool warned = false;;) {
    std::string problem;
    try {
      return attempt();
    } catch (const SocketError& error) {
      problem = error.what();
    }
    if (deadline.passed()) {
      fail<CommunicationError>(
          "rank {} found no meeting at {} within {:g} s (ZERORT_MEETING_TIMEOUT): {}", rank,
          terms.place.text(), terms.timeout.count(), problem);
    }
    if (deadline.elapsed() > kWarnOfWaitAfter && !std::exchange(warned, true)) {
      Log({}, rank).warn("still looking for the job's meeting: " + problem);
    }
    std::this_thread::sleep_for(
        std::clamp(deadline.elapsed() / 8, Seconds(2e-3), Stopwatch::kLongestNap));
  }
}

/// At the job's port if that is free, and otherwise at any, which the store there passes on.
Socket open_meeting(const MeetingTerms& terms, Deadline& deadline) {
  if (!terms.at_store) {
    if (std::optional<Socket> listener = Socket::listen(terms.place, deadline))
      return std::move(*listener);
  }
  const Socket store = Socket::connect(terms.place, deadline);
  std::optional<Socket> listener = Socket::listen({store.local().host, 0}, deadline);
  if (!listener) fail<CommunicationError>("rank 0 finds no free port");
  try {
    Deadline soon(kPromptAnswer, &deadline);
    torch_store::set(store, meeting_key(terms), listener->local().text(), soon);
  } catch (const SocketError& error) {
    fail<CommunicationError>(
        "rank 0 cannot listen at {}: another job, or a second rank 0, has that port, and does not "
        "answer as PyTorch's store does ({}); give the launcher another port, or name a free port "
        "in ZERORT_MEETING",
        terms.place.text(), error.what());
  }
  return std::move(*listener);
}

/// A connection on which rank 0 awaits a greeting.
Socket find_meeting(const MeetingTerms& terms, Deadline& deadline) {
  const std::string key = meeting_key(terms);
  const std::string opening = torch_store::opening_wait(key);
  const auto knock = [&](const Socket& socket, Deadline& until) {
    socket.write(std::as_bytes(std::span(opening)), until);
    return socket.read_value<char>(until);
  };
  Socket first = Socket::connect(terms.place, deadline);
  const char answer = knock(first, deadline);
  if (answer == kMeetingIsHere) return first;
  const std::optional<HostPort> place =
      answer == torch_store::kKeyIsSet ? HostPort::parse(torch_store::get(first, key, deadline))
                                       : std::nullopt;
  if (!place) {
    fail<CommunicationError>("what answers at {} is neither rank 0 nor PyTorch's store",
                             terms.place.text());
  }
  if (place->is_loopback() && !first.local().is_loopback()) {
    fail<CommunicationError>(
        "{} is a loopback address on rank 0's own host, where no other can reach it; give every "
        "rank ZERORT_MEETING=ADDRESS:PORT",
        terms.place.host);
  }
  Deadline soon(kPromptAnswer, &deadline);
  Socket second = Socket::connect(*place, soon);
  if (knock(second, soon) != kMeetingIsHere) fail<SocketError>("the store has an old address");
  return second;
}

void await_verdict(const Socket& rank_zero, Seconds timeout) {
  std::string failure;
  try {
    Deadline deadline(timeout + kPromptAnswer);  // Rank 0 can say more of who is late.
    failure = printable(rank_zero.read_value<Verdict>(deadline).text());
  } catch (const SocketError& error) {
    failure = fmt::format("rank 0 was lost while the job was meeting: {}", error.what());
  }
  if (!failure.empty()) throw CommunicationError(failure);
}

}  // namespace

Meeting::Meeting(const MeetingTerms& terms, int rank, int size)
    : rank_(rank), size_(size), timeout_(terms.timeout) {
  const XXH128_hash_t token = XXH3_128bits(terms.token.data(), terms.token.size());
  const Greeting greeting{{terms.version}, {terms.job}, {token.low64, token.high64}, rank, size};
  Deadline deadline(timeout_);
  if (rank == 0) {
    Socket listener =
        keep_trying(terms, 0, deadline, [&] { return open_meeting(terms, deadline); });
    connections_ = admit_ranks(std::move(listener), greeting, deadline);
    tell_ranks(connections_, {});
    return;
  }
  connections_.push_back(keep_trying(terms, rank, deadline, [&] {
    Socket socket = find_meeting(terms, deadline);
    socket.write_value(greeting, deadline);
    const std::string objection = socket.read_value<Verdict>(deadline).text();
    if (objection.empty()) return socket;
    fail<CommunicationError>("the meeting at {} turned rank {} away: {}", terms.place.text(), rank,
                             printable(objection));
  }));
  await_verdict(connections_[0], timeout_);
}

void Meeting::all_gather(std::span<const std::byte> mine, std::span<std::byte> all) const {
  Deadline deadline(timeout_);
  int peer = 0;
  try {
    if (rank_ != 0) {
      connections_[0].write(mine, deadline);
      await_verdict(connections_[0], timeout_);
      return connections_[0].read(all, deadline);
    }
    std::ranges::copy(mine, all.begin());
    for (peer = 1; peer <= std::ssize(connections_); ++peer) {
      connections_[peer - 1].read(all.subspan(peer * mine.size(), mine.size()), deadline);
    }
  } catch (const SocketError& error) {
    const std::string failure =
        fmt::format("rank {} was lost while the job was meeting: {}", peer, error.what());
    if (rank_ == 0) tell_ranks(connections_, Verdict(failure));
    throw CommunicationError(failure);
  }
  for (const Socket& connection : connections_) {
    try {
      connection.write_value(Verdict(), deadline);
      connection.write(all, deadline);
    } catch (const SocketError&) {
      continue;  // The next wait for that rank names it, to all the others too.
    }
  }
}

std::string Meeting::ip_address() const {
  const auto far = std::ranges::find_if(
      connections_, [](const Socket& each) { return !each.local().is_loopback(); });
  // Ranks that met by the loopback are on rank 0's host, and take the address that it has.
  using Text = std::array<char, 64>;
  Text own{};
  (far != connections_.end() ? far->local().host : "127.0.0.1").copy(own.data(), own.size() - 1);
  std::vector<Text> all(size_);
  all_gather(std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(all)));
  return all[far != connections_.end() ? rank_ : 0].data();
}

}  // namespace zerort
