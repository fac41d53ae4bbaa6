#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string>

#include "base/settings.hpp"
#include "device/device.hpp"
#include "device/disk.hpp"
#include "memory/timeline.hpp"
#include "zerort/report.hpp"

namespace zerort {

enum class MemoryKind : std::uint8_t {
  device,
  peer_visible,  ///< The device's, where peers reach it quickest.
  per_host,  ///< The device's, with one copy for a host's ranks where it allows that. Collective.
  pinned,    ///< The host's, which the device's copies and kernels reach.
  pageable,  ///< The host's alone.
};

/// An engine's memory, which its report shows under `label`.
using Allocator = std::function<Allocate(MemoryKind kind, std::string label)>;

/// The same for its files. The label then ends in kOnDisk, and does not count in the total.
using CreateFile = std::function<SharedFile(const std::string& directory, const std::string& label,
                                            std::int64_t bytes)>;
inline constexpr std::string_view kOnDisk = " on disk";

/// A number of bytes and its peak. One thread at a time changes it, and any may read it.
class Gauge {
 public:
  explicit Gauge(std::string label, Timeline* timeline = nullptr)
      : label_(std::move(label)), timeline_(timeline) {}

  void add(std::int64_t bytes);
  void record_to(Timeline& timeline);
  const std::string& label() const { return label_; }
  MemoryUse read() const { return {label_, current_, peak_}; }

 private:
  std::string label_;
  Timeline* timeline_;
  std::atomic<std::int64_t> current_ = 0;
  std::atomic<std::int64_t> peak_ = 0;
};

/// Accounts for all of an engine's memory, by label. It must outlive the buffers.
class Ledger {
 public:
  /// Allocates from `source` under `label`. Its MemoryError lists what holds the memory.
  Allocate account(std::string label, Allocate source, Side side = Side::device);
  CreateFile account_files(Disk& disk);

  Gauge& live_gradients() { return live_gradients_; }
  Gauge& gathered_weights() { return gathered_weights_; }
  MemoryReport report() const;
  std::int64_t device_bytes() const { return device_bytes_; }
  /// Puts what is held now, and every later change, on `timeline`, which must outlive the buffers.
  void record_to(Timeline& timeline);

 private:
  Buffer allocate(const std::string& label, const Allocate& source, Side side, std::int64_t bytes);
  void charge(const std::string& label, Medium medium, std::int64_t bytes);
  std::string holders() const;

  mutable std::mutex mutex_;
  std::deque<Gauge> labels_;
  Gauge total_{"total"};
  Gauge live_gradients_{"live gradients"};
  Gauge gathered_weights_{"gathered weights"};
  std::atomic<std::int64_t> device_bytes_ = 0;
  std::int64_t allocations_ = 0;
  Timeline* timeline_ = nullptr;
};

}  // namespace zerort
