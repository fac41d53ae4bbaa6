// The two ways to a sum. Both bring every rank's terms to the owner, whose kernel adds them in rank
// order, so they give the same bits as each other and as the CPU.
#pragma once

#include <span>
#include <vector>

#include "comm/cuda/gpu_kernels.hpp"
#include "comm/cuda/kernel_clock.hpp"
#include "comm/cuda/sequence.hpp"

namespace zerort {

/// The size of each sender's mailbox in an inbox of about `inbox_bytes`.
std::int64_t mailbox_bytes(std::int64_t inbox_bytes, int ranks);

/// Grouped sends and receives, straight from the pieces' own memory.
class LinkRoute {
 public:
  /// `group` is the sequence's own, or a part of it.
  LinkRoute(Sequence& sequence, GpuKernels& kernels, const Transport& group,
            std::int64_t inbox_bytes, const Allocate& allocate);

  void reduce(std::span<const ReducePiece> pieces, Stream stream);

 private:
  Sequence& sequence_;
  GpuKernels& kernels_;
  std::vector<int> link_ranks_;  // By rank in the group.
  Buffer memory_;
  gpu::Inbox inbox_;
};

/// Each rank's window (see gpu::Peers), mapped into this process.
struct PeerWindows {
  std::vector<Buffer> of_rank;
  std::int64_t mailbox_bytes = 0;
};

/// The kernel of peer_kernels.hpp.
class PeerRoute {
 public:
  PeerRoute(Gpu& device, GpuKernels& kernels, PeerWindows windows, int rank);

  void reduce(std::span<const ReducePiece> pieces, Seconds timeout, Stream stream);

 private:
  GpuKernels& kernels_;
  PeerWindows windows_;
  KernelClock clock_;
  gpu::Peers peers_{};
};

}  // namespace zerort
