#include "memory/ledger.hpp"

#include <algorithm>
#include <utility>

#include "base/fail.hpp"
#include "base/log.hpp"

namespace zerort {

void Gauge::add(std::int64_t bytes) {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  const std::int64_t now = current_.load(kRelaxed) + bytes;
  current_.store(now, kRelaxed);
  if (now > peak_.load(kRelaxed)) peak_.store(now, kRelaxed);
  if (timeline_ != nullptr) timeline_->sample(label_, now);
}

void Gauge::record_to(Timeline& timeline) {
  timeline_ = &timeline;
  timeline.sample(label_, current_);
}

Allocate Ledger::account(std::string label, Allocate source, Side side) {
  return [this, label = std::move(label), source = std::move(source), side](std::int64_t bytes) {
    return bytes == 0 ? Buffer{} : allocate(label, source, side, bytes);
  };
}

CreateFile Ledger::account_files(Disk& disk) {
  return [this, &disk](const std::string& directory, const std::string& what, std::int64_t bytes) {
    SharedFile file;
    try {
      file = disk.create(directory, bytes);
    } catch (const MemoryError& error) {
      fail<MemoryError>("out of disk space for the {}: {}", what, error.what());
    }
    const std::string label = what + std::string(kOnDisk);
    charge(label, Medium::disk, bytes);
    return SharedFile(file.get(), [=, this, kept = file](const ScratchFile*) {
      charge(label, Medium::disk, -bytes);
    });
  };
}

MemoryReport Ledger::report() const {
  const std::lock_guard lock(mutex_);
  MemoryReport report{
      {}, total_.read(), live_gradients_.read(), gathered_weights_.read(), allocations_};
  for (const Gauge& gauge : labels_) report.allocated.push_back(gauge.read());
  return report;
}

void Ledger::record_to(Timeline& timeline) {
  const std::lock_guard lock(mutex_);
  timeline_ = &timeline;
  for (Gauge& gauge : labels_) gauge.record_to(timeline);
  for (Gauge* gauge : {&total_, &live_gradients_, &gathered_weights_}) gauge->record_to(timeline);
}

Buffer Ledger::allocate(const std::string& label, const Allocate& source, Side side,
                        std::int64_t bytes) {
  Buffer buffer;
  try {
    buffer = source(bytes);
  } catch (const MemoryError& error) {
    fail<MemoryError>("out of memory for {} of {}: {}. This rank holds {}", format_bytes(bytes),
                      label, error.what(), holders());
  }
  const std::int64_t share = bytes / buffer.sharers;
  const Medium medium = side == Side::device ? Medium::device : Medium::host;
  charge(label, medium, share);
  const auto refund = [this, label, medium, share, memory = buffer.memory](void*) {
    charge(label, medium, -share);
  };
  return {{buffer.data(), refund}, buffer.sharers};
}

void Ledger::charge(const std::string& label, Medium medium, std::int64_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto known = std::find_if(labels_.begin(), labels_.end(),
                                  [&](const Gauge& gauge) { return gauge.label() == label; });
  (known != labels_.end() ? *known : labels_.emplace_back(label, timeline_)).add(bytes);
  if (medium != Medium::disk) total_.add(bytes);
  if (medium == Medium::device) device_bytes_ += bytes;
  if (bytes > 0) ++allocations_;
}

std::string Ledger::holders() const {
  std::string text;
  for (const MemoryUse& use : report().allocated) {
    if (use.current_bytes == 0) continue;
    text += fmt::format("{}{} of {}", text.empty() ? "" : ", ", format_bytes(use.current_bytes),
                        use.label);
  }
  return text.empty() ? "nothing else" : text;
}

}  // namespace zerort
