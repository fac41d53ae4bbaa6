#pragma once

#include <array>
#include <memory>
#include <vector>

#include "comm/hosts.hpp"
#include "comm/transports/network/network_channel.hpp"
#include "comm/transports/rounds.hpp"
#include "comm/transports/shm/rendezvous.hpp"

namespace zerort {

/// Collectives over several hosts: a network's messages between them, and shared memory within
/// each.
///
/// Data moves in rounds of bounded size, two at a time, so that the network carries one while the
/// processor works on the other. A group that lies on one host leaves everything to that host.
class NetworkTransport final : public Transport {
 public:
  /// Collective. The group of all the job's ranks. `timeout` is for connecting them, and `advice`
  /// ends the error if that passes.
  static std::shared_ptr<Transport> join(std::shared_ptr<Network> network,
                                         const Rendezvous& rendezvous,
                                         Seconds timeout = kDefaultTimeout,
                                         std::string advice = {});
  /// `host` is the group's members on this host, in the group's order.
  NetworkTransport(NetworkGroup group, std::shared_ptr<ShmTransport> host);

  int rank() const override { return channel_.group().rank; }
  int size() const override { return channel_.size(); }
  int job_rank(int rank) const override { return channel_.group().members[rank].rank; }
  int host_of(int rank) const override { return channel_.group().hosts[rank]; }
  int local_rank() const override { return host_->local_rank(); }

  void reduce_scatter(const Tag& tag, std::span<const ReducePiece> pieces) override;
  void all_gather(const Tag& tag, std::span<const GatherPiece> pieces) override;
  void all_reduce(const Tag& tag, void* values, DType type, std::int64_t count) override;
  void sum_natively(const Tag& tag, const NativeReduce& reduce) override;
  std::shared_ptr<Transport> split(int color, int key) override;

  Buffer allocate_peer_visible(std::int64_t bytes) override {
    return host_->allocate_peer_visible(bytes);
  }
  Buffer allocate_per_host(std::int64_t bytes) override;

  Seconds timeout() const override { return channel_.timeout; }
  void set_timeout(Seconds timeout) override;
  int threads() const override { return host_->threads(); }
  void set_threads(int threads) override { host_->set_threads(threads); }
  void report_error(std::string_view cause) noexcept override;
  void cancel() noexcept override;
  std::optional<std::string> lost_peer(const Tag& during) const override {
    return channel_.find_lost(during);
  }
  void summon() noexcept override { channel_.summon(); }
  bool summoned() const override { return channel_.summoned(); }
  Seconds time_waiting() const override { return channel_.time_waiting() + host_->time_waiting(); }
  std::int64_t network_bytes() const override { return channel_.group().endpoint->network_bytes; }
  void count_network_bytes(std::int64_t bytes) override {
    channel_.group().endpoint->network_bytes += bytes;
  }

 private:
  /// One of the two rounds in flight. Each box has a lane for every rank.
  struct RoundBuffers {
    std::byte* to(int rank) const { return outbox.data() + rank * lane; }
    std::byte* from(int rank) const { return inbox.data() + rank * lane; }

    Buffer outbox;
    Buffer inbox;
    std::int64_t lane;
    std::unique_ptr<Transfers> transfers;
  };

  bool alone() const { return host_->size() == size(); }
  bool is_near(int other) const { return host_of(other) == host_of(rank()); }
  bool goes_to_host(const GatherPiece& piece, int host) const {
    return piece.receiver == kEveryone || hosts_.host_of(piece.receiver) == host;
  }
  int relay(int owner, int receiver) const;

  template <class Start, class Finish>
  void pipeline(std::size_t rounds, const Start& start, const Finish& finish);
  void send_terms(std::span<const ReducePiece> pieces, const Round& round, RoundBuffers& buffers);
  void pass_terms_on_host(const Tag& tag, std::span<const ReducePiece> pieces, const Round& round,
                          const RoundBuffers& buffers);
  void send_slices(std::span<const GatherPiece> pieces, const Round& round, RoundBuffers& buffers);
  void hand_out_slices(const Tag& tag, std::span<const GatherPiece> pieces, const Round& round,
                       const RoundBuffers& buffers);

  std::shared_ptr<ShmTransport> host_;
  NetworkChannel channel_;
  Hosts hosts_;
  std::int64_t lane_bytes_;
  std::array<std::unique_ptr<RoundBuffers>, 2> in_flight_;
};

}  // namespace zerort
