#pragma once

#include <memory>
#include <vector>

#include "comm/transport.hpp"
#include "comm/transports/rounds.hpp"
#include "comm/transports/shm/channel.hpp"

namespace zerort {

/// Collectives among the processes or threads of one host.
///
/// Memory from allocate_peer_visible() is used where it lies: an owner adds its peers' gradients
/// straight from their buffers, and casts its weights straight into theirs. Any other memory goes
/// through each rank's staging area, a round at a time.
class ShmTransport final : public Transport {
 public:
  /// Collective over the segment's members: the group of them all.
  static std::shared_ptr<ShmTransport> join(std::shared_ptr<Segment> segment, int index,
                                            int job_rank, int local_rank);
  ShmTransport(std::shared_ptr<Membership> membership, std::vector<int> members, int rank,
               std::int64_t channel);

  int rank() const override { return channel_.rank(); }
  int size() const override { return channel_.size(); }
  int job_rank(int rank) const override { return channel_.member(rank).job_rank; }
  int host_of(int /*rank*/) const override { return 0; }
  int local_rank() const override { return membership().local_rank(); }

  void reduce_scatter(const Tag& tag, std::span<const ReducePiece> pieces) override;
  void all_gather(const Tag& tag, std::span<const GatherPiece> pieces) override;
  void all_reduce(const Tag& tag, void* values, DType type, std::int64_t count) override;
  std::shared_ptr<Transport> split(int color, int key) override { return split_host(color, key); }

  Buffer allocate_peer_visible(std::int64_t bytes) override { return membership().allocate(bytes); }
  Buffer allocate_per_host(std::int64_t bytes) override;

  Seconds timeout() const override { return channel_.timeout; }
  void set_timeout(Seconds timeout) override { channel_.timeout = timeout; }
  int threads() const override { return threads_; }
  void set_threads(int threads) override { threads_ = threads; }
  void report_error(std::string_view cause) noexcept override;
  void cancel() noexcept override { channel_.cancel(); }
  std::optional<std::string> lost_peer(const Tag& during) const override {
    return channel_.find_lost(during);
  }
  void summon() noexcept override { channel_.summon(); }
  bool summoned() const override { return channel_.summoned(); }
  Seconds time_waiting() const override { return channel_.time_waiting(); }
  std::int64_t network_bytes() const override { return 0; }

  /// The two ways that all_reduce() chooses between. One shot must fit a staging area.
  void all_reduce_in_one_shot(const Tag& tag, void* values, DType type, std::int64_t count);
  void all_reduce_in_two_shots(const Tag& tag, void* values, DType type, std::int64_t count);

  /// For a transport that joins this host to others.
  std::shared_ptr<ShmTransport> split_host(int color, int key);
  Channel& channel() { return channel_; }

 private:
  Membership& membership() const { return *channel_.membership(); }
  Segment& segment() const { return membership().segment(); }
  bool reachable(const void* address) const;

  template <class Piece>
  std::vector<Round> cut(std::span<const Piece> pieces, std::int64_t bytes_per_owner) const {
    return cut_into_rounds(pieces, size(), {bytes_per_owner, Message::kMostAddresses / size()});
  }
  std::vector<Round> begin_reduction(const Tag& tag, std::span<const ReducePiece> pieces);
  std::byte* staged_terms(const ReducePiece& piece, const Slice& slice) const;
  void offer_terms(std::span<const ReducePiece> pieces, const Round& round);
  void add_terms(std::span<const ReducePiece> pieces, const Round& round);
  void return_sums(const ReducePiece& piece, const Slice& slice, std::size_t index);
  void push(std::span<const GatherPiece> pieces, const Round& round);
  void stage(std::span<const GatherPiece> pieces, const Round& round);
  std::int64_t lane_bytes() const {
    return Message::kStagingBytes / size() / kAlignment * kAlignment;
  }

  Channel channel_;
  int threads_ = 1;
};

}  // namespace zerort
