#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "comm/transports/shm/shm_transport.hpp"
#include "zerort/world.hpp"

namespace zerort {

/// Takes the place of the host's name, in deciding which ranks of a machine are one host.
inline constexpr const char* kHostVariable = "ZERORT_HOST";

/// Finds out which of a job's ranks share a host, with nothing but an all-gather, and gives each
/// host its shared memory.
class Rendezvous {
 public:
  /// Collective. `all_gather` must outlive this. A launcher may have given this rank its
  /// `local_rank`, and even the `segment` of which it is that member.
  Rendezvous(int rank, int size, const World::AllGather& all_gather,
             std::optional<int> local_rank = {}, std::shared_ptr<Segment> segment = {});

  int rank() const { return rank_; }
  /// Each rank's host, counted from 0.
  const std::vector<int>& hosts() const { return hosts_; }
  /// The first rank that is not on rank 0's.
  std::optional<int> first_on_another_host() const;
  /// The first rank that has another kernel or network namespace than this one.
  std::optional<int> first_beyond_loopback() const { return first_beyond_loopback_; }
  /// Collective. The group of this host's ranks.
  std::shared_ptr<ShmTransport> join_host() const;
  /// Collective. Every rank's value.
  template <class Plain>
  std::vector<Plain> gather(const Plain& mine) const {
    std::vector<Plain> all(size_);
    all_gather_(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }
  /// Collective. If `work` throws on any rank, all throw CommunicationError.
  void together(const std::function<void()>& work) const;

 private:
  std::shared_ptr<Segment> share_segment(const std::vector<int>& residents) const;

  int rank_;
  int size_;
  const World::AllGather& all_gather_;
  std::shared_ptr<Segment> launchers_segment_;
  std::vector<int> hosts_;
  std::optional<int> first_beyond_loopback_;
  int local_rank_ = 0;
  bool through_proc_ = false;
};

}  // namespace zerort
