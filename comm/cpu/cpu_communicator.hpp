#pragma once

#include <memory>

#include "comm/communicator.hpp"
#include "comm/traced.hpp"
#include "device/cpu/cpu_device.hpp"

namespace zerort {

/// Runs a transport's blocking collectives on the CPU's streams.
class CpuCommunicator final : public Communicator {
 public:
  CpuCommunicator(CpuDevice& device, std::shared_ptr<Transport> transport,
                  Timeline* timeline = nullptr)
      : device_(device), transport_(std::move(transport)), timeline_(timeline) {}

  void reduce_scatter(Tag tag, std::vector<ReducePiece> pieces, Stream stream) override;
  void all_gather(Tag tag, std::vector<GatherPiece> pieces, Stream stream) override;
  void all_reduce(Tag tag, void* values, DType type, std::int64_t count, Stream stream) override;
  void reduce_natively(Tag tag, const NativeReduce& reduce, Stream stream) override;
  std::unique_ptr<Reducer> reducer_for(std::shared_ptr<Transport> part) override {
    return std::make_unique<CpuCommunicator>(device_, std::move(part), timeline_);
  }
  Buffer allocate_peer_visible(std::int64_t bytes, const Allocate& plain) override;
  Buffer allocate_per_host(std::int64_t bytes, const Allocate& plain) override;
  void cancel() noexcept override { transport_->cancel(); }

 private:
  template <class Operation>
  void run_in_turn(Tag tag, Stream stream, Operation operation) {
    device_.wait(stream, previous_);
    device_.run(stream, [this, tag = std::move(tag), operation = std::move(operation)] {
      traced(timeline_, *transport_, tag, [&] { operation(tag); });
    });
    previous_ = device_.record(stream);
  }

  CpuDevice& device_;
  std::shared_ptr<Transport> transport_;
  Timeline* timeline_;
  Event previous_;
};

}  // namespace zerort
