#include "runtime/gradients/bucket_queue.hpp"

#include <algorithm>
#include <functional>
#include <limits>
#include <utility>

namespace zerort {

BucketQueue::BucketQueue(const Plan& plan) : plan_(plan) { start_pass(); }

void BucketQueue::start_pass() {
  buckets_.clear();
  for (const Bucket& bucket : plan_.buckets()) {
    buckets_.push_back({bucket.parameters.size(), bucket.parameters.size(), false});
  }
  left_.clear();
  schedule_.clear();
  sequence_.clear();
  popped_ = 0;
  in_order_ = 0;
  held_elements_ = 0;
}

void BucketQueue::settle(std::size_t parameter) {
  for (const std::size_t bucket : plan_.buckets_of(parameter)) {
    if (--buckets_[bucket].unsettled == 0) held_elements_ += plan_.buckets()[bucket].elements;
  }
  if (!plan_.groups().weights) admit_in_order();
}

void BucketQueue::leave(std::size_t parameter) {
  if (!plan_.groups().weights) return;
  for (const std::size_t bucket : plan_.buckets_of(parameter)) {
    if (--buckets_[bucket].in_scope == 0) left_.insert(bucket);
  }
}

void BucketQueue::admit_left() {
  for (const std::size_t bucket : left_) {
    const bool in_turn = !continues(bucket) || buckets_[bucket - 1].admitted;
    if (buckets_[bucket].unsettled == 0 && in_turn) admit(bucket);
  }
  std::erase_if(left_, [&](std::size_t bucket) { return buckets_[bucket].admitted; });
}

void BucketQueue::schedule(std::vector<Due> dues) {
  constexpr std::int64_t kNever = std::numeric_limits<std::int64_t>::max();
  std::vector<std::int64_t> moves(buckets_.size(), kNever);
  for (Due& due : dues) {
    if (continues(due.bucket)) due.moves = std::max(due.moves, moves[due.bucket - 1]);
    moves[due.bucket] = due.moves;
  }
  std::erase_if(dues, [](const Due& due) { return due.moves == kNever; });
  std::ranges::sort(dues, std::greater());
  schedule_ = std::move(dues);
  moves_ = 0;
}

std::optional<std::size_t> BucketQueue::overdue() {
  admit_due();
  if (schedule_.empty() || schedule_.back().moves > moves_) return std::nullopt;
  return schedule_.back().bucket;
}

void BucketQueue::admit_all() {
  for (; !schedule_.empty(); schedule_.pop_back()) admit(schedule_.back().bucket);
  admit_in_order();
}

std::optional<std::size_t> BucketQueue::pop() {
  admit_due();
  if (popped_ == sequence_.size()) return std::nullopt;
  return sequence_[popped_++];
}

std::optional<std::size_t> BucketQueue::obstacle(std::int64_t tolerated) const {
  if (plan_.groups().weights || held_elements_ <= tolerated) return std::nullopt;
  return in_order_;
}

// A gradient is released with its last bucket, which therefore must not overtake its others.
bool BucketQueue::continues(std::size_t bucket) const {
  return plan_.buckets_of(plan_.buckets()[bucket].parameters.front()).first != bucket;
}

void BucketQueue::admit(std::size_t bucket) {
  if (buckets_[bucket].admitted) return;
  buckets_[bucket].admitted = true;
  held_elements_ -= plan_.buckets()[bucket].elements;
  sequence_.push_back(bucket);
}

void BucketQueue::admit_in_order() {
  while (in_order_ < buckets_.size() && buckets_[in_order_].unsettled == 0) admit(in_order_++);
}

void BucketQueue::admit_due() {
  for (; !schedule_.empty(); schedule_.pop_back()) {
    const auto [moves, bucket] = schedule_.back();
    if (moves > moves_ || buckets_[bucket].unsettled > 0) return;
    admit(bucket);
  }
}

}  // namespace zerort
