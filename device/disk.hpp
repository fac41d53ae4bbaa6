#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/scratch_file.hpp"
#include "device/cpu/worker.hpp"

struct io_uring;

namespace zerort {

using SharedFile = std::shared_ptr<const ScratchFile>;

/// A rank's file transfers, on a thread of their own. Batches run in order, and the transfers of
/// one run together.
///
/// They happen between collectives that peers wait for, so a failure is not thrown. It is kept for
/// good, nothing is transferred after it, and the ranks tell each other where they next meet.
class Disk {
 public:
  struct Transfer {
    SharedFile file;
    Pages pages;
  };
  struct Traffic {
    std::int64_t read = 0;
    std::int64_t written = 0;
  };
  using Ticket = std::int64_t;

  virtual ~Disk() = default;

  virtual SharedFile create(const std::filesystem::path& directory, std::int64_t bytes);
  /// The thread calls `wait_for_memory` first.
  Ticket submit(std::vector<Transfer> batch, std::function<void()> wait_for_memory = {});
  void wait(Ticket ticket) const;
  void drain() const;
  /// Uses files on the calling thread, after all that has been submitted.
  void in_turn(const std::function<void()>& work);
  /// Returns once no transfer can touch memory any more, and none holds a file.
  void shut_down() noexcept;

  /// Null while all is well.
  std::exception_ptr failure() const;
  /// Throws it.
  void check() const;
  /// Of the batches so far.
  Traffic traffic() const { return traffic_; }

 private:
  void attempt(const std::function<void()>& work);
  void run(std::span<Transfer> batch);
  void run_on_ring(std::span<Transfer> transfers);

  Traffic traffic_;
  mutable std::mutex mutex_;
  std::exception_ptr failure_;
  std::shared_ptr<io_uring> ring_;  // Null where it is forbidden.
  std::unique_ptr<Worker> worker_;  // From the first file on.
};

}  // namespace zerort
