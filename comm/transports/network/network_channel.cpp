#include "comm/transports/network/network_channel.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/fail.hpp"

namespace zerort {

NetworkChannel::NetworkChannel(NetworkGroup group, Channel& host)
    : group_(std::move(group)),
      host_(host),
      headers_(std::make_shared<Header[]>(size())),
      header_transfers_(network().open({headers_})) {}

NetworkChannel::~NetworkChannel() {
  // The library may still be at work on a failed group, and might then wait as it frees it.
  if (!failure_.empty() && native_sum_.value_or(nullptr))
    new (std::nothrow) NativeSum(std::move(*native_sum_));
  if (failure_.empty() && host_.size() < size())
    group_.endpoint->notify(group_.members, operations_, {});
}

void NetworkChannel::run(const Tag& tag, std::uint64_t signature,
                         const std::function<void()>& operation) {
  host_.membership()->origin().check(tag);
  if (!failure_.empty()) throw CommunicationError(failure_);
  if (network().closed())
    fail<CommunicationError>("{} cannot run: the network has been finalised", tag);
  tag_ = &tag;
  try {
    if (cancelled_) fail<CommunicationError>("{} was cancelled", tag);
    meet(signature);
    operation();
    ++operations_;
  } catch (const std::exception& error) {
    failure_ = error.what();
    const std::string cause =
        cancelled_ ? left_during(tag, suspect(group_.rank)) : std::string(error.what());
    host_.break_off(cause);
    group_.endpoint->notify(group_.members, operations_, cancelled_ ? "" : cause);
    throw CommunicationError(failure_);
  }
}

void NetworkChannel::wait(Transfers& transfers) {
  const auto start = std::chrono::steady_clock::now();
  transfers.wait([&](Seconds waited) {
    look_for_trouble(transfers, waited);
    return true;
  });
  seconds_waiting_ = seconds_waiting_ + Seconds(std::chrono::steady_clock::now() - start).count();
}

const NativeSum& NetworkChannel::native_sum() {
  if (native_sum_) return *native_sum_;
  confirm_meeting();  // The library's call has no deadline.
  std::vector<int> ranks(size());
  std::ranges::transform(group_.members, ranks.begin(), &Address::rank);
  return native_sum_.emplace(network().native_sum(ranks));
}

std::optional<std::string> NetworkChannel::find_lost(const Tag& tag) const {
  const std::optional<Farewell> farewell = group_.endpoint->find_farewell(address(), UINT64_MAX);
  if (!farewell) return host_.find_lost(tag);
  if (!farewell->failure.empty()) return farewell->failure;
  return left_during(tag, group_.endpoint->suspect(farewell->rank));
}

void NetworkChannel::meet(std::uint64_t signature) {
  Header& mine = headers_[group_.rank];
  mine.signature = signature;
  const std::size_t letters = tag_->copy(mine.tag, sizeof mine.tag - 1);
  mine.tag[letters] = '\0';
  const auto bytes = static_cast<std::int64_t>(offsetof(Header, tag) + letters + 1);
  for (int step = 1; step < size(); ++step) {
    const int peer = (group_.rank + step) % size();
    receive(*header_transfers_, &headers_[peer], sizeof mine, peer);
    send(*header_transfers_, &mine, bytes, peer);
  }
  wait(*header_transfers_);
  for (int rank = 1; rank < size(); ++rank) {
    if (headers_[rank].signature == headers_[0].signature) continue;
    throw CommunicationError(
        out_of_step(suspect(0), headers_[0].tag, suspect(rank), headers_[rank].tag));
  }
}

/// A rank that comes late to a meeting finds the headers of peers that have since given up. So each
/// says again that it is there, which those cannot do, and heeds no cancellation once it has.
void NetworkChannel::confirm_meeting() {
  committed_ = true;
  meet(headers_[group_.rank].signature);
  committed_ = false;
  look_for_farewell();
}

void NetworkChannel::look_for_farewell() const {
  if (const std::optional<Farewell> farewell =
          group_.endpoint->find_farewell(address(), operations_)) {
    throw CommunicationError(farewell->failure.empty() ? departure_of(farewell->rank)
                                                       : farewell->failure);
  }
}

void NetworkChannel::look_for_trouble(Transfers& transfers, Seconds waited) const {
  if (cancelled_ && !committed_) fail<CommunicationError>("{} was cancelled", *tag_);
  look_for_farewell();
  if (const std::optional<std::string> death = host_.find_dead(*tag_)) {
    throw CommunicationError(*death);
  }
  if (const std::optional<Loss> loss = transfers.find_loss(waited)) {
    throw CommunicationError(lost_in(*tag_, group_.endpoint->suspect(loss->rank), loss->reason));
  }
  if (waited < timeout) return;
  if (connecting_advice && !transfers.awaited().empty()) {
    fail<CommunicationError>("the network did not connect rank {} to rank {} within {:g} s{}",
                             group_.rank, *transfers.awaited().begin(), timeout.count(),
                             *connecting_advice);
  }
  std::vector<Suspect> late;
  for (const int rank : transfers.awaited()) late.push_back(group_.endpoint->suspect(rank));
  if (late.empty()) {
    fail<CommunicationError>("the network did not finish {} within {:g} s (zerort.timeout_seconds)",
                             *tag_, timeout.count());
  }
  throw CommunicationError(late_for(*tag_, late, timeout.count()) +
                           (is_whole_host(transfers.awaited())
                                ? "; a whole host is silent, so it or its link may be down"
                                : ""));
}

/// Whether they include all the members on some host.
bool NetworkChannel::is_whole_host(const std::set<int>& job_ranks) const {
  std::set<int> silent(group_.hosts.begin(), group_.hosts.end());
  for (int rank = 0; rank < size(); ++rank) {
    if (!job_ranks.contains(group_.members[rank].rank)) silent.erase(group_.hosts[rank]);
  }
  return !silent.empty();
}

std::string NetworkChannel::departure_of(int job_rank) const {
  // A rank leaves as its stack unwinds, and reports the cause only once it has caught it.
  for (int i = 0; i < 100 && group_.endpoint->suspect(job_rank).last_error.empty(); ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return left_during(*tag_, group_.endpoint->suspect(job_rank));
}

}  // namespace zerort
