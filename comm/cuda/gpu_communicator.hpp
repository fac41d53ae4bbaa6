#pragma once

#include <memory>

#include "comm/communicator.hpp"
#include "comm/cuda/gpu_reducer.hpp"

namespace zerort {

/// Collectives on a GPU's memory. Sums in rank order are ours, and all else is NCCL's.
class GpuCommunicator final : public Communicator {
 public:
  /// Collective.
  GpuCommunicator(Gpu& device, GpuKernels& kernels, const std::shared_ptr<Transport>& transport,
                  std::shared_ptr<CollectiveLog> log, Fabric fabric);

  void open_inboxes(const Allocate& allocate) override { reducer_.open_inboxes(allocate); }
  void reduce_scatter(Tag tag, std::vector<ReducePiece> pieces, Stream stream) override;
  void all_gather(Tag tag, std::vector<GatherPiece> pieces, Stream stream) override;
  void gather_shards(Tag tag, std::vector<GatherPiece> pieces, std::span<const Shards> wholes,
                     Stream stream) override;
  void all_reduce(Tag tag, void* values, DType type, std::int64_t count, Stream stream) override;
  void reduce_natively(Tag tag, const NativeReduce& reduce, Stream stream) override;

  std::unique_ptr<Reducer> reducer_for(std::shared_ptr<Transport> part) override {
    return std::make_unique<GpuReducer>(sequence_, kernels_, std::move(part), fabric_);
  }
  void announce(const Tag& tag, std::span<const ReducePiece> pieces) override {
    sequence_->announce(tag, signature_of(tag, pieces));
  }

  Buffer allocate_peer_visible(std::int64_t bytes, const Allocate& plain) override {
    return plain(bytes);
  }
  Buffer allocate_per_host(std::int64_t bytes, const Allocate& plain) override {
    return plain(bytes);
  }
  std::string break_off(const std::string& cause) override { return sequence_->break_off(cause); }
  void cancel() noexcept override;

  /// Whether sums go through peer memory, and not over the links.
  bool has_peer_memory() const { return reducer_.has_peer_memory(); }

 private:
  void issue(const Tag& tag, std::uint64_t signature, Stream stream,
             const std::function<void()>& work);
  /// Puts this rank's own pieces in their places on it, and then makes the transfers.
  void gather(std::span<const GatherPiece> pieces, std::vector<Transfer> transfers, Stream stream);

  GpuKernels& kernels_;
  Fabric fabric_;
  int rank_;
  int ranks_;
  std::shared_ptr<Sequence> sequence_;
  GpuReducer reducer_;
  Event previous_;
};

inline Connect connect_gpus(Gpu& device, GpuKernels& kernels, Fabric fabric) {
  return [&device, &kernels, fabric = std::move(fabric)](const auto& group, auto log) {
    return std::make_unique<GpuCommunicator>(device, kernels, group, std::move(log), fabric);
  };
}

}  // namespace zerort
