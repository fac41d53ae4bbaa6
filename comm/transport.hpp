#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "comm/pieces.hpp"
#include "comm/transports/stopwatch.hpp"
#include "device/device.hpp"

namespace zerort {

inline constexpr Seconds kDefaultTimeout{600};

/// Blocking collectives on host memory, for one group of ranks and one thread at a time.
///
/// Each wait has a deadline and notices a dead peer. It then throws CommunicationError on every
/// rank, and so does every later operation. Destroying a transport never waits. In a forked
/// child its operations throw InputError, and nothing that is done to it reaches a rank.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// A member's rank in the whole job, which is how messages name it.
  virtual int job_rank(int rank) const = 0;
  /// Equal for ranks that share memory.
  virtual int host_of(int rank) const = 0;
  /// This rank's number among all the job's ranks on its host.
  virtual int local_rank() const = 0;

  virtual void reduce_scatter(const Tag& tag, std::span<const ReducePiece> pieces) = 0;
  /// With no pieces it is a barrier. A receiver that does not want a piece may give no destination.
  virtual void all_gather(const Tag& tag, std::span<const GatherPiece> pieces) = 0;
  /// In place, with the bits of TwoShots.
  virtual void all_reduce(const Tag& tag, void* values, DType type, std::int64_t count) = 0;
  /// Its `op` must be a plain sum. With no library to ask, the result is rounded once.
  virtual void sum_natively(const Tag& tag, const NativeReduce& reduce) {
    std::vector<ReducePiece> pieces;
    for (int owner = 0; owner < size(); ++owner) {
      const void* part = advance(reduce.terms, reduce.type, owner * reduce.count);
      pieces.push_back({owner, reduce.type, reduce.count, part, {reduce.result, reduce.type}});
    }
    reduce_scatter(tag, pieces);
  }
  /// The new group has its own sequence of operations, and starts with this one's settings.
  virtual std::shared_ptr<Transport> split(int color, int key) = 0;
  /// A split in which each rank lists its new group, itself included.
  virtual std::shared_ptr<Transport> subgroup(std::span<const int> members) {
    return split(members[0],
                 static_cast<int>(std::ranges::find(members, rank()) - members.begin()));
  }

  /// Local. Memory that the host's other ranks read and write in place. Any other is staged.
  virtual Buffer allocate_peer_visible(std::int64_t bytes) = 0;
  /// Collective. One buffer for all the group's ranks on a host. A gather into it writes it once.
  virtual Buffer allocate_per_host(std::int64_t bytes) = 0;

  virtual Seconds timeout() const = 0;
  virtual void set_timeout(Seconds timeout) = 0;
  /// The threads that its kernels use: at first, this rank's share of the host's cores.
  virtual int threads() const = 0;
  virtual void set_threads(int threads) = 0;

  // Any thread may call these at any time.

  /// Leaves a cause for peers to quote if this rank goes on to leave or to fall out of step.
  virtual void report_error(std::string_view cause) noexcept = 0;
  /// Fails the operation that is waiting for peers to begin, and all later ones.
  virtual void cancel() noexcept = 0;
  /// What to say if a rank is known to have died, left or cancelled, to one who waits for it in
  /// something other than a transport.
  virtual std::optional<std::string> lost_peer(const Tag& during) const = 0;
  /// Asks the other ranks for a meeting that they do not expect, and does not wait.
  virtual void summon() noexcept = 0;
  virtual bool summoned() const = 0;
  virtual Seconds time_waiting() const = 0;
  /// Sent to other hosts by this rank, in all the groups of the job.
  virtual std::int64_t network_bytes() const = 0;
  /// Adds what this rank has sent by other means, such as NCCL.
  virtual void count_network_bytes(std::int64_t /*bytes*/) {}

  void barrier(const Tag& tag) { all_gather(tag, {}); }
  bool spans_hosts() const {
    for (int other = 1; other < size(); ++other) {
      if (host_of(other) != host_of(0)) return true;
    }
    return false;
  }
};

}  // namespace zerort
