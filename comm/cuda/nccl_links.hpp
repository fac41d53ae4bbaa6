#pragma once

#include <memory>
#include <mutex>

#include "comm/cuda/links.hpp"
#include "comm/cuda/nccl_library.hpp"
#include "comm/transport.hpp"

namespace zerort {

/// A non-blocking NCCL communicator. No call into NCCL then waits for a peer, so every wait is ours
/// and has a deadline, and another thread can abort between any two calls.
class NcclLinks final : public Links {
 public:
  /// Collective. `patience` bounds each of the waits that end the communicator.
  NcclLinks(const NcclLibrary& nccl, int gpu, std::shared_ptr<Transport> transport,
            Seconds patience = Seconds(5));
  ~NcclLinks() override;

  void transfer(std::span<const Transfer> transfers, Stream stream) override;
  void reduce(const NativeReduce& reduce, Stream stream) override;
  std::optional<std::string> failure() override;
  void abort() noexcept override;

 private:
  /// Makes a call that may go on in the background, and waits until it is over.
  template <class Call>
  void complete(const char* name, Seconds timeout, const Call& call);
  template <class Call>
  ncclResult_t unless_aborted(const Call& call);
  /// Frees the communicator, once, by ncclCommDestroy or ncclCommAbort.
  void release(ncclResult_t (*call)(ncclComm_t)) noexcept;
  ncclResult_t progress() const;
  std::string describe(ncclResult_t result) const;

  NcclLibrary nccl_;
  int gpu_;
  std::shared_ptr<Transport> transport_;
  Seconds patience_;
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
  bool released_ = false;
};

}  // namespace zerort
