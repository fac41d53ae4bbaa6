#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "comm/collective_log.hpp"
#include "comm/transport.hpp"

namespace zerort {

/// Sums in rank order on a device's memory, in stream order.
///
/// A group's collectives run in the order of the calls, even on different streams. The transport
/// beneath is free for other use only while those streams are empty.
class Reducer {
 public:
  virtual ~Reducer() = default;

  /// Collective, before the first sum. A GPU receives its peers' terms in memory from `allocate`.
  virtual void open_inboxes(const Allocate& /*allocate*/) {}
  virtual void reduce_scatter(Tag tag, std::vector<ReducePiece> pieces, Stream stream) = 0;
};

/// All of a transport's collectives, in the same way.
class Communicator : public Reducer {
 public:
  virtual void all_gather(Tag tag, std::vector<GatherPiece> pieces, Stream stream) = 0;
  /// The same, where every piece's destination is within its owner's shard of one of `wholes`. What
  /// lies between the pieces may be overwritten.
  virtual void gather_shards(Tag tag, std::vector<GatherPiece> pieces,
                             std::span<const Shards> /*wholes*/, Stream stream) {
    all_gather(std::move(tag), std::move(pieces), stream);
  }
  virtual void all_reduce(Tag tag, void* values, DType type, std::int64_t count, Stream stream) = 0;
  /// On the CPU it takes only a plain sum.
  virtual void reduce_natively(Tag tag, const NativeReduce& reduce, Stream stream) = 0;

  /// Local. For a level of an algorithm, among `part` of the group. GPUs keep its transfers in the
  /// group's own order, and leave it to the algorithm to announce() each call on all the ranks.
  virtual std::unique_ptr<Reducer> reducer_for(std::shared_ptr<Transport> part) = 0;
  virtual void announce(const Tag& /*tag*/, std::span<const ReducePiece> /*pieces*/) {}

  /// Local. Device memory that peers reach quickest, or `plain` memory where that is as good.
  virtual Buffer allocate_peer_visible(std::int64_t bytes, const Allocate& plain) = 0;
  /// Collective. Memory whose contents are the same on all ranks, and which they may therefore
  /// share. Only one of them may write a given byte, and only while none reads it.
  virtual Buffer allocate_per_host(std::int64_t bytes, const Allocate& plain) = 0;

  /// Fails the collectives of ranks that keep logs, and returns the best that they know of why.
  virtual std::string break_off(const std::string& cause) { return cause; }
  /// Stops what waits for peers, so that the device can shut down.
  virtual void cancel() noexcept = 0;
};

/// Collective. Makes a device's communicator for a group. With a log, GPUs note their collectives
/// there for its owner to compare. Without one their hosts meet before each.
using Connect = std::function<std::unique_ptr<Communicator>(std::shared_ptr<Transport>,
                                                            std::shared_ptr<CollectiveLog>)>;

}  // namespace zerort
