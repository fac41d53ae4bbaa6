#include "comm/cuda/routes.hpp"

#include <algorithm>
#include <map>
#include <utility>

namespace zerort {
namespace {

std::vector<int> ranks_within(const Transport& whole, const Transport& part) {
  std::map<int, int> by_job_rank;
  for (int rank = 0; rank < whole.size(); ++rank) by_job_rank[whole.job_rank(rank)] = rank;
  std::vector<int> ranks(part.size());
  for (int rank = 0; rank < part.size(); ++rank) ranks[rank] = by_job_rank.at(part.job_rank(rank));
  return ranks;
}

}  // namespace

std::int64_t mailbox_bytes(std::int64_t inbox_bytes, int ranks) {
  // In a large job the inbox grows instead, since short messages cannot fill a link.
  const std::int64_t bytes = std::max(inbox_bytes / ranks, inbox_bytes / 128);
  return round_up(bytes, bytes_of(DType::f64, kBlock));
}

LinkRoute::LinkRoute(Sequence& sequence, GpuKernels& kernels, const Transport& group,
                     std::int64_t inbox_bytes, const Allocate& allocate)
    : sequence_(sequence),
      kernels_(kernels),
      link_ranks_(ranks_within(sequence.transport(), group)),
      memory_(allocate(mailbox_bytes(inbox_bytes, group.size()) * group.size())),
      inbox_{memory_.data(), mailbox_bytes(inbox_bytes, group.size()), group.rank(), group.size()} {
}

void LinkRoute::reduce(std::span<const ReducePiece> pieces, Stream stream) {
  // A missing gradient is sent as zeros, from the one mailbox that nobody writes to.
  std::byte* const zeros = inbox_.mailbox(inbox_.rank);
  std::int64_t zeroed = 0;
  const Lane limits{inbox_.mailbox_bytes, gpu::Batch<gpu::ReduceSlice>::kCapacity};
  for (std::vector<gpu::ReduceSlice>& round : gpu::slice_up(pieces, inbox_.ranks, limits)) {
    std::vector<Transfer> transfers;
    for (const gpu::ReduceSlice& slice : round) {
      const std::int64_t bytes = bytes_of(slice.type, slice.count);
      if (slice.owner == inbox_.rank) {
        for (int peer = 0; peer < inbox_.ranks; ++peer) {
          if (peer == inbox_.rank) continue;
          transfers.push_back({Transfer::Kind::receive, link_ranks_[peer],
                               inbox_.mailbox(peer) + slice.staged_at, bytes});
        }
        continue;
      }
      if (slice.source == nullptr && bytes > zeroed) {
        sequence_.device().zero(zeros, zeroed = bytes, stream);
      }
      void* terms = slice.source == nullptr ? zeros : const_cast<void*>(slice.source);
      transfers.push_back({Transfer::Kind::send, link_ranks_[slice.owner], terms, bytes});
    }
    sequence_.transfer(transfers, stream);
    std::erase_if(round, [&](const gpu::ReduceSlice& slice) { return slice.owner != inbox_.rank; });
    kernels_.add(round, inbox_, stream);
  }
}

PeerRoute::PeerRoute(Gpu& device, GpuKernels& kernels, PeerWindows windows, int rank)
    : kernels_(kernels), windows_(std::move(windows)), clock_(device) {
  for (const Buffer& window : windows_.of_rank) peers_.windows[peers_.ranks++] = window.data();
  peers_.mailbox_bytes = windows_.mailbox_bytes;
  peers_.rank = rank;
  peers_.alarm = device.alarm().word();
  peers_.clock = clock_.nanoseconds();
}

void PeerRoute::reduce(std::span<const ReducePiece> pieces, Seconds timeout, Stream stream) {
  // A little longer than the watchdog takes, whose message can name the collective.
  const Seconds patience = timeout + Watchdog::kLongestInquiry + Seconds(1);
  constexpr double kCenturySeconds = 3e9;
  peers_.patience_nanoseconds =
      static_cast<std::int64_t>(std::min(patience.count(), kCenturySeconds) * 1e9);
  const Lane limits{peers_.mailbox_bytes, gpu::Batch<gpu::ReduceSlice>::kCapacity / peers_.ranks};
  for (const std::vector<gpu::ReduceSlice>& round : gpu::slice_up(pieces, peers_.ranks, limits)) {
    ++peers_.round;
    gpu::Shot shot{{}, peers_};
    for (const gpu::ReduceSlice& slice : round) shot.batch.add(slice);
    kernels_.launch(shot, stream);
  }
}

}  // namespace zerort
