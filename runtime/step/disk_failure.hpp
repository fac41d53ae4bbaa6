#pragma once

#include <exception>

#include "comm/consensus.hpp"
#include "runtime/backend.hpp"

namespace zerort {

/// Turns one rank's failed disk into the same error on all, for the rest of the engine's life.
class DiskFailure {
 public:
  DiskFailure(const ZeroSettings& zero, const Streams& streams, Disk& disk, Transport& everyone)
      : has_files_(zero.uses_disk()), streams_(streams), disk_(disk), everyone_(everyone) {}

  /// Collective, in a job that has files. Throws on every rank if a transfer has failed on any.
  void share(const Tag& tag) {
    if (!has_files_) return;
    // A GPU's streams do not use the transport.
    if (streams_.device.is_host()) streams_.drain();
    try {
      Consensus(everyone_).share(tag, disk_.failure());
    } catch (const Error&) {
      shared_ = std::current_exception();
      throw;
    }
  }
  /// The same, once all that has been started is on the disk.
  void confirm(const Tag& tag) {
    disk_.drain();
    share(tag);
  }
  /// Local. Throws what has been shared.
  void check() const {
    if (shared_) std::rethrow_exception(shared_);
  }

 private:
  bool has_files_;
  const Streams& streams_;
  Disk& disk_;
  Transport& everyone_;
  std::exception_ptr shared_;
};

}  // namespace zerort
