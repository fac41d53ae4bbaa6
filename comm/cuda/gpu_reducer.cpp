#include "comm/cuda/gpu_reducer.hpp"

#include <utility>

#include "comm/consensus.hpp"

namespace zerort {

GpuReducer::GpuReducer(std::shared_ptr<Sequence> sequence, GpuKernels& kernels,
                       std::shared_ptr<Transport> group, Fabric fabric)
    : sequence_(std::move(sequence)),
      kernels_(kernels),
      group_(std::move(group)),
      fabric_(std::move(fabric)) {}

// The watchdog is still there to bound this wait. Afterwards no peer has anything left to write
// here, since its flag is the last thing that it writes in a round.
GpuReducer::~GpuReducer() {
  if (sequence_->transport().size() > 1) sequence_->device().shut_down();
}

void GpuReducer::open_inboxes(const Allocate& allocate) {
  const int ranks = group_->size();
  if (ranks == 1 || by_peers_ || by_links_) return;
  // A window has two inboxes.
  PeerWindows windows{{}, mailbox_bytes(fabric_.inbox_bytes / 2, ranks)};
  if (ranks <= gpu::kMostPeers && !group_->spans_hosts()) {
    windows.of_rank = fabric_.map_windows(
        *group_, gpu::Peers::window_bytes(windows.mailbox_bytes, ranks), allocate);
  }
  Consensus(*group_).together("the opening of inboxes", [&] {
    if (windows.of_rank.empty()) {
      by_links_.emplace(*sequence_, kernels_, *group_, fabric_.inbox_bytes, allocate);
    } else {
      by_peers_.emplace(sequence_->device(), kernels_, std::move(windows), group_->rank());
    }
  });
}

void GpuReducer::reduce_scatter(Tag tag, std::vector<ReducePiece> pieces, Stream stream) {
  sequence_->issue(tag, stream, previous_, [&] { reduce(pieces, stream); });
}

void GpuReducer::reduce(std::span<const ReducePiece> pieces, Stream stream) {
  if (by_peers_) return by_peers_->reduce(pieces, sequence_->transport().timeout(), stream);
  if (group_->size() > 1) return by_links_.value().reduce(pieces, stream);
  std::vector<AccumulateTask> tasks;
  tasks.reserve(pieces.size());
  for (const ReducePiece& piece : pieces) {
    tasks.push_back({piece.source, piece.type, piece.count, piece.sum});
  }
  kernels_.accumulate(std::move(tasks), stream);
}

}  // namespace zerort
