#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "comm/transports/network/endpoint.hpp"
#include "comm/transports/network/network.hpp"
#include "comm/transports/shm/channel.hpp"

namespace zerort {

struct NetworkGroup {
  std::shared_ptr<Endpoint> endpoint;
  int rank;
  std::vector<Address> members;
  std::vector<int> hosts;
};

/// Where a group's ranks on all hosts meet, and how they fail together.
class NetworkChannel {
 public:
  /// `host` is the channel of the members on this host.
  NetworkChannel(NetworkGroup group, Channel& host);
  ~NetworkChannel();
  NetworkChannel(const NetworkChannel&) = delete;
  NetworkChannel& operator=(const NetworkChannel&) = delete;

  const NetworkGroup& group() const { return group_; }
  Network& network() const { return group_.endpoint->network(); }
  int size() const { return static_cast<int>(group_.members.size()); }

  /// Runs `operation` once every rank has come to the same one. Whatever it throws fails this and
  /// every later operation, on all ranks.
  void run(const Tag& tag, std::uint64_t signature, const std::function<void()>& operation);

  // Within an operation. Ranks are the group's.

  void send(Transfers& transfers, const void* data, std::int64_t bytes, int to) const {
    transfers.send(data, bytes, group_.members[to]);
  }
  void receive(Transfers& transfers, void* data, std::int64_t bytes, int from) const {
    transfers.receive(data, bytes, group_.members[from].rank, address().tag);
  }
  /// Throws once the transfers can no longer finish.
  void wait(Transfers& transfers);
  /// Collective the first time. Empty if the network has none.
  const NativeSum& native_sum();

  // Any thread may call these.

  /// What to say if a member has left the group, after however many operations.
  std::optional<std::string> find_lost(const Tag& tag) const;
  void summon() const noexcept { group_.endpoint->summon(group_.members); }
  bool summoned() const { return group_.endpoint->summoned(address()); }
  void cancel() noexcept { cancelled_ = true; }
  Seconds time_waiting() const { return Seconds(seconds_waiting_.load()); }

  Seconds timeout = kDefaultTimeout;
  /// Set while the ranks first connect, when a silent one is out of reach rather than late.
  std::optional<std::string> connecting_advice;

 private:
  /// What a rank is about to do.
  struct Header {
    std::uint64_t signature;
    char tag[248];
  };

  void meet(std::uint64_t signature);
  void confirm_meeting();
  void look_for_farewell() const;
  void look_for_trouble(Transfers& transfers, Seconds waited) const;
  bool is_whole_host(const std::set<int>& job_ranks) const;
  const Address& address() const { return group_.members[group_.rank]; }
  std::string departure_of(int job_rank) const;
  Suspect suspect(int rank) const { return group_.endpoint->suspect(group_.members[rank].rank); }

  NetworkGroup group_;
  Channel& host_;
  std::shared_ptr<Header[]> headers_;
  std::unique_ptr<Transfers> header_transfers_;
  std::optional<NativeSum> native_sum_;
  const Tag* tag_ = nullptr;
  std::uint64_t operations_ = 0;
  std::string failure_;
  bool committed_ = false;
  std::atomic<bool> cancelled_ = false;
  std::atomic<double> seconds_waiting_ = 0;
};

}  // namespace zerort
