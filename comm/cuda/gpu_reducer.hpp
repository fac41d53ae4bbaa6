#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "comm/communicator.hpp"
#include "comm/cuda/fabric.hpp"
#include "comm/cuda/routes.hpp"

namespace zerort {

/// Sums among a sequence's ranks or some of them, by the quickest route that they have.
class GpuReducer final : public Reducer {
 public:
  GpuReducer(std::shared_ptr<Sequence> sequence, GpuKernels& kernels,
             std::shared_ptr<Transport> group, Fabric fabric);
  ~GpuReducer() override;

  void open_inboxes(const Allocate& allocate) override;
  void reduce_scatter(Tag tag, std::vector<ReducePiece> pieces, Stream stream) override;
  /// As part of a collective that the caller issues. Through peer memory, the owner of a piece may
  /// be kEveryone.
  void reduce(std::span<const ReducePiece> pieces, Stream stream);
  bool has_peer_memory() const { return by_peers_.has_value(); }

 private:
  std::shared_ptr<Sequence> sequence_;
  GpuKernels& kernels_;
  std::shared_ptr<Transport> group_;
  Fabric fabric_;
  std::optional<LinkRoute> by_links_;
  std::optional<PeerRoute> by_peers_;
  Event previous_;
};

}  // namespace zerort
