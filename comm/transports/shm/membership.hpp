#pragma once

#include <memory>
#include <mutex>

#include "base/origin.hpp"
#include "comm/transports/shm/deadlock.hpp"
#include "comm/transports/shm/segment.hpp"
#include "device/device.hpp"
#include "memory/extents.hpp"

namespace zerort {

/// One rank's place in its host's segment, and its allocator there. The rank has left once every
/// transport and buffer that refers to this is gone.
class Membership : public std::enable_shared_from_this<Membership> {
 public:
  Membership(std::shared_ptr<Segment> segment, int index, int job_rank, int local_rank);
  ~Membership();

  Segment& segment() const { return *segment_; }
  int index() const { return index_; }
  /// The same, unless the machine has ranks that cannot share memory.
  int local_rank() const { return local_rank_; }
  Member& self() const { return segment_->member(index_); }
  const Origin& origin() const { return origin_; }
  DeadlockDetector& deadlocks() { return deadlocks_; }

  /// This rank's cores over the ranks that may run on them. Valid once all have joined.
  double core_share() const;

  /// Zeros that this rank alone frees.
  Buffer allocate(std::int64_t bytes);
  /// Zeros that `holders` ranks each take with hold_per_host(). The last to let go frees them.
  std::int64_t create_per_host(std::int64_t bytes, int holders);
  Buffer hold_per_host(std::int64_t offset);

 private:
  std::int64_t take(std::int64_t bytes);
  void give(std::int64_t offset, std::int64_t bytes) noexcept;

  std::shared_ptr<Segment> segment_;
  int index_;
  int local_rank_;
  Origin origin_;
  DeadlockDetector deadlocks_{*segment_, index_};
  std::mutex mutex_;
  Extents free_;
};

}  // namespace zerort
