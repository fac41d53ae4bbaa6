#include "comm/transports/shm/membership.hpp"

#include <algorithm>
#include <utility>

#include "base/blocks.hpp"

namespace zerort {
namespace {

/// Stands in the page before a buffer that several ranks hold.
struct PerHostHeader {
  std::int64_t bytes;
  int sharers;
  std::atomic<int> holders;
};

}  // namespace

Membership::Membership(std::shared_ptr<Segment> segment, int index, int job_rank, int local_rank)
    : segment_(std::move(segment)), index_(index), local_rank_(local_rank) {
  segment_->claim(index_);
  self().job_rank = job_rank;
  sched_getaffinity(0, sizeof self().cores, &self().cores);
}

Membership::~Membership() { self().state = Member::State::left; }

double Membership::core_share() const {
  int rivals = 0;
  for (int other = 0; other < segment_->members(); ++other) {
    cpu_set_t both;
    CPU_AND(&both, &self().cores, &segment_->member(other).cores);
    if (CPU_COUNT(&both) > 0) ++rivals;
  }
  return static_cast<double>(CPU_COUNT(&self().cores)) / std::max(rivals, 1);
}

Buffer Membership::allocate(std::int64_t bytes) {
  if (bytes == 0) return {};
  bytes = round_up(bytes, Segment::kPage);
  const std::int64_t offset = take(bytes);
  return {{segment_->at(offset), [owner = shared_from_this(), offset, bytes](void*) {
             if (!owner->origin_.forked()) owner->give(offset, bytes);
           }}};
}

std::int64_t Membership::create_per_host(std::int64_t bytes, int holders) {
  bytes = Segment::kPage + round_up(bytes, Segment::kPage);
  const std::int64_t offset = take(bytes);
  new (segment_->at(offset)) PerHostHeader{bytes, holders, holders};
  return offset;
}

Buffer Membership::hold_per_host(std::int64_t offset) {
  auto* header = reinterpret_cast<PerHostHeader*>(segment_->at(offset));
  const auto let_go = [holder = shared_from_this(), header, offset](void*) {
    if (!holder->origin_.forked() && --header->holders == 0) holder->give(offset, header->bytes);
  };
  return {{segment_->at(offset + Segment::kPage), let_go}, header->sharers};
}

std::int64_t Membership::take(std::int64_t bytes) {
  origin_.check("an allocation of shared memory");
  std::optional<std::int64_t> reused;
  {
    const std::lock_guard lock(mutex_);
    reused = free_.take(bytes);
  }
  const std::int64_t offset = reused ? *reused : segment_->extend(bytes);
  try {
    segment_->commit(offset, bytes);
  } catch (const MemoryError&) {
    give(offset, bytes);
    throw;
  }
  return offset;
}

void Membership::give(std::int64_t offset, std::int64_t bytes) noexcept {
  segment_->discard(offset, bytes);
  const std::lock_guard lock(mutex_);
  free_.give(offset, bytes);
}

}  // namespace zerort
