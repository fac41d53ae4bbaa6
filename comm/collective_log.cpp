#include "comm/collective_log.hpp"

#include <xxhash.h>

#include <algorithm>

#include "base/fail.hpp"
#include "comm/consensus.hpp"

namespace zerort {
namespace {

/// A step of 64 micro-batches through 80 layers.
constexpr std::int64_t kRemembered = 1 << 14;

}  // namespace

void CollectiveLog::add(const Tag& tag) {
  const std::lock_guard lock(mutex_);
  if (failure_) throw CommunicationError(*failure_);
  const std::uint64_t before = recent_.empty() ? 0 : recent_.back().hash;
  recent_.push_back({tag, XXH3_64bits_withSeed(tag.data(), tag.size(), before)});
  if (std::ssize(recent_) <= kRemembered) return;
  recent_.pop_front();
  ++forgotten_;
}

std::uint64_t CollectiveLog::hash() const {
  const std::lock_guard lock(mutex_);
  return recent_.empty() ? 0 : recent_.back().hash;
}

std::optional<std::string> CollectiveLog::compare(Transport& group) const {
  std::unique_lock lock(mutex_);
  const std::deque<Entry> recent = recent_;
  const std::int64_t forgotten = forgotten_;
  lock.unlock();

  const Tag tag = "the comparison of collectives";
  const Consensus consensus(group);
  const std::int64_t count = forgotten + std::ssize(recent);
  const std::vector<std::int64_t> counts = consensus.gather(tag, count);
  const auto laggard = std::ranges::min_element(counts);
  const auto differ_at = [&](std::int64_t index) {
    const auto hashes = consensus.gather(tag, recent[index - forgotten].hash);
    return std::ranges::count(hashes, hashes[0]) < std::ssize(hashes);
  };

  // Among those that every rank has made, and still remembers.
  const std::int64_t oldest = std::max<std::int64_t>(std::ranges::max(counts) - kRemembered, 0);
  if (std::int64_t last = *laggard - 1; last >= oldest && differ_at(last)) {
    for (std::int64_t first = oldest; first < last;) {
      const std::int64_t middle = (first + last) / 2;
      differ_at(middle) ? last = middle : first = middle + 1;
    }
    // Ranks that meet under different tags fail with both, and with each other's last errors.
    if (last == 0 || last > oldest) group.barrier(recent[last - forgotten].tag);
    zerort::fail<CommunicationError>(
        "the ranks are out of step, since more than {} collectives ago; set "
        "zerort.check_collectives to find where",
        kRemembered);
  }
  if (*laggard == count || *laggard < forgotten) return std::nullopt;
  return fmt::format("rank {} has not come to {}",
                     group.job_rank(static_cast<int>(laggard - counts.begin())),
                     recent[*laggard - forgotten].tag);
}

void CollectiveLog::fail(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = cause;
}

std::optional<std::string> CollectiveLog::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

}  // namespace zerort
