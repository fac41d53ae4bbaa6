#include "comm/world/meeting/admission.hpp"

#include <fmt/format.h>
#include <poll.h>

#include <cstring>
#include <list>
#include <map>
#include <utility>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "comm/world/meeting/torch_store.hpp"

namespace zerort {
namespace {

/// Connections that may be open beyond one for each rank. The oldest that has not greeted then
/// goes.
constexpr std::size_t kSpareConnections = 64;
constexpr int kMostWarnings = 20;
constexpr std::size_t kMostRanksNamed = 16;

/// These few bytes always fit the socket's buffer. A peer that has gone is noticed when it is read.
template <class Plain>
void send_briefly(const Socket& socket, const Plain& value) {
  try {
    Deadline none({});
    socket.write_value(value, none);
  } catch (const SocketError&) {
    return;
  }
}

class Admission {
 public:
  Admission(Socket listener, const Greeting& own) : listener_(std::move(listener)), own_(own) {}

  bool complete() const { return std::ssize(ranks_) == own_.size - 1; }

  /// Deals with what has come, or comes within a short while.
  void serve() {
    std::vector<pollfd> watched{{listener_.descriptor(), POLLIN}};
    for (const Visitor& each : visitors_) watched.push_back({each.socket.descriptor(), POLLIN});
    poll(watched.data(), watched.size(), static_cast<int>(1000 * Stopwatch::kLongestNap.count()));
    auto event = watched.begin();
    visitors_.remove_if([&](Visitor& each) { return (++event)->revents != 0 && hear(each); });
    // A rank that has given up, or been restarted, may come again.
    if (complete()) std::erase_if(ranks_, [](auto& each) { return each.second.closed_by_peer(); });
    if (std::optional<Socket> socket = listener_.accept()) {
      std::string origin = socket->remote().text();
      visitors_.push_back({std::move(*socket), std::move(origin)});
    }
    if (visitors_.size() + ranks_.size() > own_.size + kSpareConnections) {
      warn(visitors_.front(), "it has not said who it is");
      visitors_.pop_front();
    }
  }

  std::string absentees() const {
    std::vector<std::string> names;
    for (int rank = 1; rank < own_.size && names.size() < kMostRanksNamed; ++rank) {
      if (!ranks_.contains(rank)) names.push_back(fmt::format("rank {}", rank));
    }
    const std::size_t more = own_.size - 1 - ranks_.size() - names.size();
    return fmt::format("{}{}", fmt::join(names, ", "),
                       more > 0 ? fmt::format(" and {} more", more) : "");
  }

  std::vector<Socket> take_ranks() {
    std::vector<Socket> sockets;
    sockets.reserve(ranks_.size());
    for (auto& [rank, socket] : ranks_) sockets.push_back(std::move(socket));
    return sockets;
  }

 private:
  struct Visitor {
    Socket socket;
    std::string origin;
    std::string said;
  };

  /// Whether it is no longer a visitor.
  bool hear(Visitor& visitor) {
    std::string& said = visitor.said;
    const std::size_t known = said.size();
    const std::size_t wanted = opening_.size() + (known < opening_.size() ? 0 : sizeof(Greeting));
    said.resize(wanted);
    try {
      said.resize(known +
                  visitor.socket.read_some(std::as_writable_bytes(std::span(said)).subspan(known)));
    } catch (const SocketError&) {
      return true;
    }
    if (!opening_.starts_with(said.substr(0, opening_.size() - kJobDigits))) {
      warn(visitor, "it is not a rank of a zerort job");
      return true;
    }
    if (said.size() < wanted) return false;
    if (wanted == opening_.size()) {
      send_briefly(visitor.socket, kMeetingIsHere);
      return false;
    }
    Greeting greeting{};
    std::memcpy(static_cast<void*>(&greeting), &said[opening_.size()], sizeof greeting);
    const std::string objection = objection_to(greeting);
    send_briefly(visitor.socket, Verdict(objection));
    if (objection.empty()) {
      ranks_.insert_or_assign(greeting.rank, std::move(visitor.socket));
    } else {
      warn(visitor, objection);
    }
    return true;
  }

  /// The token comes first, so that a stranger learns nothing else.
  std::string objection_to(const Greeting& greeting) const {
    if (greeting.token_hash != own_.token_hash) return "its ZERORT_TOKEN is not the job's";
    if (greeting.version != own_.version) {
      return fmt::format("it has zerort {}, and rank 0 has {}", printable(greeting.version.text()),
                         own_.version.text());
    }
    if (greeting.job != own_.job) {
      return fmt::format("it belongs to the job '{}', and this is '{}'",
                         printable(greeting.job.text()), own_.job.text());
    }
    if (greeting.size != own_.size || greeting.rank < 1 || greeting.rank >= own_.size) {
      return fmt::format("it is rank {} of {}, and this job has {} ranks", greeting.rank,
                         greeting.size, own_.size);
    }
    const auto earlier = ranks_.find(greeting.rank);
    if (earlier == ranks_.end() || earlier->second.closed_by_peer()) return {};
    return fmt::format("rank {} has already come, from {}", greeting.rank,
                       earlier->second.remote().host);
  }

  void warn(const Visitor& visitor, std::string_view reason) {
    if (++warnings_ > kMostWarnings) return;
    Log({}, 0).warn(fmt::format("the meeting turned away {}: {}", visitor.origin, reason));
  }

  Socket listener_;
  Greeting own_;
  std::string opening_ =
      torch_store::opening_wait(std::string(kMeetingKey).append(kJobDigits, '0'));
  std::list<Visitor> visitors_;
  std::map<int, Socket> ranks_;
  int warnings_ = 0;
};

}  // namespace

std::vector<Socket> admit_ranks(Socket listener, const Greeting& own, Deadline& deadline) {
  const HostPort place = listener.local();
  const char* remark = place.is_loopback() ? "; no other host can reach that address" : "";
  Admission admission(std::move(listener), own);
  for (bool warned = false; !admission.complete() && !deadline.passed(); admission.serve()) {
    if (deadline.elapsed() < kWarnOfWaitAfter || std::exchange(warned, true)) continue;
    Log({}, 0).warn(
        fmt::format("still waiting at {} for {}{}", place.text(), admission.absentees(), remark));
  }
  if (admission.complete()) return admission.take_ranks();
  const std::string failure =
      fmt::format("{} did not come to the meeting at {} within {:g} s (ZERORT_MEETING_TIMEOUT){}",
                  admission.absentees(), place.text(), deadline.allowed().count(), remark);
  tell_ranks(admission.take_ranks(), Verdict(failure));
  throw CommunicationError(failure);
}

void tell_ranks(const std::vector<Socket>& ranks, const Verdict& verdict) {
  for (const Socket& rank : ranks) send_briefly(rank, verdict);
}

}  // namespace zerort
