#pragma once

#include <functional>
#include <memory>

#include "comm/cuda/call_thread.hpp"
#include "comm/cuda/links.hpp"
#include "comm/cuda/nccl_library.hpp"
#include "comm/transport.hpp"

namespace zerort {

/// A blocking NCCL communicator, since a non-blocking one starts a thread for each group of calls.
///
/// A call may wait for peers while NCCL connects to them, so one lasting thread makes the calls,
/// and an abort lets go of whoever is waiting for it.
class NcclLinks final : public Links {
 public:
  /// Collective. `patience` bounds the wait for the communicator's end.
  NcclLinks(const NcclLibrary& nccl, int gpu, const std::shared_ptr<Transport>& transport,
            Seconds patience = Seconds(5));
  ~NcclLinks() override;

  void transfer(std::span<const Transfer> transfers, Stream stream) override;
  void reduce(const NativeReduce& reduce, Stream stream) override;
  std::optional<std::string> failure() override;
  void abort() noexcept override;

 private:
  struct Comm;

  /// Waits for `work` on the thread. `watch` gets the time so far, and may throw to give up.
  void call(std::function<void(Comm&)> work, const std::function<void(Seconds)>& watch = {});
  /// Frees the communicator, once, by ncclCommDestroy or ncclCommAbort.
  void release(ncclResult_t (*end)(ncclComm_t)) noexcept;

  std::shared_ptr<Comm> comm_;
  Seconds patience_;
  CallThread calls_;
  /// For the abort, since the other thread may be stuck just when none can be started any more.
  CallThread ending_;
};

}  // namespace zerort
