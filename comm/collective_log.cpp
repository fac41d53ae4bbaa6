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

// Ranks that meet under different tags fail with both, and with each other's last errors.
void require_same_collective(Transport& group, const Tag& tag, std::uint64_t signature) {
  const std::vector<std::uint64_t> signatures = Consensus(group).gather(tag, signature);
  for (int rank = 1; rank < group.size(); ++rank) {
    if (signatures[rank] == signatures[0]) continue;
    fail<CommunicationError>("rank {} and rank {} came to {} with different sizes or types",
                             group.job_rank(0), group.job_rank(rank), tag);
  }
}

void CollectiveLog::add(const Tag& tag, std::uint64_t signature) {
  const std::lock_guard lock(mutex_);
  if (failure_) throw CommunicationError(*failure_);
  const std::uint64_t before = recent_.empty() ? 0 : recent_.back().hash;
  recent_.push_back({tag, signature, std::this_thread::get_id(),
                     XXH3_64bits_withSeed(tag.data(), tag.size(), before ^ signature)});
  if (std::ssize(recent_) <= kRemembered) return;
  recent_.pop_front();
  ++forgotten_;
}

std::uint64_t CollectiveLog::hash() const {
  const std::lock_guard lock(mutex_);
  return recent_.empty() ? 0 : recent_.back().hash;
}

std::optional<CollectiveLog::Lag> CollectiveLog::compare(Transport& group) const {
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
    const Entry& differing = recent[last - forgotten];
    if (last == 0 || last > oldest)
      require_same_collective(group, differing.tag, differing.signature);
    zerort::fail<CommunicationError>(
        "the ranks are out of step, since more than {} collectives ago; set "
        "zerort.check_collectives to find where",
        kRemembered);
  }
  if (*laggard == count || *laggard < forgotten) return std::nullopt;
  const Entry& missed = recent[*laggard - forgotten];
  const int rank = group.job_rank(static_cast<int>(laggard - counts.begin()));
  return Lag{fmt::format("rank {} has not come to {}", rank, missed.tag), missed.caller};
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
