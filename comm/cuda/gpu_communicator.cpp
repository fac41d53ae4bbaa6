#include "comm/cuda/gpu_communicator.hpp"

#include <utility>

namespace zerort {
namespace {

/// One shot sends everything to every peer: one meeting fewer, and N/2 times the bytes.
constexpr std::int64_t kGpuOneShotBytes = 1 << 20;

}  // namespace

GpuCommunicator::GpuCommunicator(Gpu& device, GpuKernels& kernels,
                                 const std::shared_ptr<Transport>& transport,
                                 std::shared_ptr<CollectiveLog> log, Fabric fabric)
    : kernels_(kernels),
      fabric_(std::move(fabric)),
      rank_(transport->rank()),
      ranks_(transport->size()),
      sequence_(std::make_shared<Sequence>(device, transport,
                                           ranks_ > 1 ? fabric_.open_links(transport) : nullptr,
                                           std::move(log), fabric_.links_free)),
      reducer_(sequence_, kernels, transport, fabric_) {}

// What the GPU has been given is left to finish, since the peers are likely to have it too. To tell
// them sooner that this rank is leaving would start their watchdogs' clocks while it is at work.
void GpuCommunicator::cancel() noexcept {
  sequence_->device().shut_down();
  sequence_->transport().cancel();
}

void GpuCommunicator::reduce_scatter(Tag tag, std::vector<ReducePiece> pieces, Stream stream) {
  issue(tag, signature_of(tag, pieces), stream, [&] { reducer_.reduce(pieces, stream); });
}

void GpuCommunicator::all_gather(Tag tag, std::vector<GatherPiece> pieces, Stream stream) {
  using enum Transfer::Kind;
  std::vector<Transfer> transfers;
  for (const GatherPiece& piece : pieces) {
    const std::int64_t bytes = bytes_of(piece.type, piece.count);
    if (piece.receiver == kEveryone) {
      transfers.push_back({broadcast, piece.owner, piece.destination, bytes});
    } else if (piece.owner == rank_ && piece.receiver != rank_) {
      transfers.push_back({send, piece.receiver, const_cast<void*>(piece.source), bytes});
    } else if (piece.owner != rank_ && piece.receiver == rank_) {
      transfers.push_back({receive, piece.owner, piece.destination, bytes});
    }
  }
  issue(tag, signature_of(tag, pieces), stream,
        [&] { gather(pieces, std::move(transfers), stream); });
}

void GpuCommunicator::gather_shards(Tag tag, std::vector<GatherPiece> pieces,
                                    std::span<const Shards> wholes, Stream stream) {
  std::vector<Transfer> transfers;
  for (const Shards& whole : wholes) {
    transfers.push_back({Transfer::Kind::all_gather, 0, whole.data, whole.shard_bytes});
  }
  issue(tag, signature_of(tag, pieces), stream,
        [&] { gather(pieces, std::move(transfers), stream); });
}

void GpuCommunicator::all_reduce(Tag tag, void* values, DType type, std::int64_t count,
                                 Stream stream) {
  const auto part = [&](int owner, std::int64_t first, std::int64_t elements) -> ReducePiece {
    void* data = advance(values, type, first);
    return {owner, type, elements, data, {data, type}};
  };
  const ReducePiece whole = part(kEveryone, 0, count);
  issue(tag, signature_of(tag, {&whole, 1}), stream, [&] {
    if (has_peer_memory() && bytes_of(type, count) * (ranks_ - 1) <= kGpuOneShotBytes) {
      return reducer_.reduce({&whole, 1}, stream);
    }
    // The caller's buffer has no room for padding, so rank 0 takes what equal shards leave over.
    const std::int64_t shard = count / ranks_ / kBlock * kBlock;
    const ReducePiece rest = part(0, ranks_ * shard, count - ranks_ * shard);
    std::vector<ReducePiece> pieces{rest};
    for (int owner = 0; owner < ranks_; ++owner)
      pieces.push_back(part(owner, owner * shard, shard));
    reducer_.reduce(pieces, stream);
    gather({},
           {{Transfer::Kind::all_gather, 0, values, bytes_of(type, shard)},
            {Transfer::Kind::broadcast, 0, rest.sum.values, bytes_of(type, rest.count)}},
           stream);
  });
}

void GpuCommunicator::reduce_natively(Tag tag, const NativeReduce& reduce, Stream stream) {
  const ReducePiece shape{-2 - static_cast<int>(reduce.op), reduce.type, reduce.count};
  issue(tag, signature_of(tag, {&shape, 1}), stream, [&] {
    if (ranks_ > 1) return sequence_->reduce(reduce, stream);
    const float factor = reduce.op == NativeReduce::Op::premultiplied_sum ? reduce.factor : 1;
    kernels_.convert(
        {{reduce.terms, reduce.type, reduce.result, reduce.type, reduce.count, factor}}, stream);
  });
}

void GpuCommunicator::issue(const Tag& tag, std::uint64_t signature, Stream stream,
                            const std::function<void()>& work) {
  sequence_->announce(tag, signature);
  sequence_->issue(tag, stream, previous_, work);
}

void GpuCommunicator::gather(std::span<const GatherPiece> pieces, std::vector<Transfer> transfers,
                             Stream stream) {
  std::vector<ConvertTask> casts;
  for (const GatherPiece& piece : pieces) {
    if (piece.owner != rank_ || piece.destination == nullptr) continue;
    casts.push_back({piece.source, piece.source_type, piece.destination, piece.type, piece.count});
  }
  kernels_.convert(std::move(casts), stream);
  std::erase_if(transfers, [](const Transfer& each) { return each.bytes == 0; });
  if (ranks_ > 1) sequence_->transfer(transfers, stream);
}

}  // namespace zerort
