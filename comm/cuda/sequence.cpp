#include "comm/cuda/sequence.hpp"

#include <utility>

#include "zerort/error.hpp"

namespace zerort {

Sequence::Sequence(Gpu& device, std::shared_ptr<Transport> transport, std::unique_ptr<Links> links,
                   std::shared_ptr<CollectiveLog> log, std::shared_ptr<Event> links_free)
    : device_(device),
      transport_(std::move(transport)),
      links_(std::move(links)),
      log_(std::move(log)),
      links_free_(std::move(links_free)) {
  if (!links_) return;
  watchdog_.emplace(device, *links_, *transport_, log_ ? transport_->split(0, 0) : nullptr,
                    log_.get());
}

void Sequence::announce(const Tag& tag, std::uint64_t signature) {
  origin_.check(tag);
  device_.alarm().check();
  if (!links_) return;
  fail_together([&] {
    log_ ? log_->add(tag, signature) : require_same_collective(*transport_, tag, signature);
  });
}

void Sequence::issue(const Tag& tag, Stream stream, Event& previous,
                     const std::function<void()>& work) {
  const Gpu::Range range(device_, tag.c_str());
  device_.alarm().check();
  fail_together([&] {
    if (watchdog_) watchdog_->begin(tag, transport_->timeout());
    device_.wait(stream, previous);
    work();
    previous = device_.record(stream);
    if (watchdog_) watchdog_->queued(previous);
  });
}

std::string Sequence::break_off(const std::string& cause) {
  if (watchdog_) watchdog_->fail(cause);
  return device_.alarm().cause();
}

void Sequence::transfer(std::span<const Transfer> transfers, Stream stream) {
  if (transfers.empty()) return;
  device_.wait(stream, *links_free_);
  links_->transfer(transfers, stream);
  *links_free_ = device_.record(stream);
  std::int64_t sent = 0;
  for (const Transfer& each : transfers) sent += network_bytes(each);
  transport_->count_network_bytes(sent);
}

void Sequence::reduce(const NativeReduce& reduce, Stream stream) {
  device_.wait(stream, *links_free_);
  links_->reduce(reduce, stream);
  *links_free_ = device_.record(stream);
  // A reduce-scatter's ring carries what an all-gather's does.
  transport_->count_network_bytes(
      network_bytes({Transfer::Kind::all_gather, 0, nullptr, bytes_of(reduce.type, reduce.count)}));
}

void Sequence::fail_together(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::exception& error) {
    if (!watchdog_) throw;
    throw CommunicationError(break_off(error.what()));
  }
}

// NCCL does not say what its collectives send. This is what a ring in rank order would.
std::int64_t Sequence::network_bytes(const Transfer& transfer) const {
  const int rank = transport_->rank();
  const int next = transfer.is_collective() ? (rank + 1) % transport_->size() : transfer.peer;
  if (transport_->host_of(next) == transport_->host_of(rank)) return 0;
  switch (transfer.kind) {
    case Transfer::Kind::send:
      return transfer.bytes;
    case Transfer::Kind::broadcast:
      return next == transfer.peer ? 0 : transfer.bytes;
    case Transfer::Kind::all_gather:
      return (transport_->size() - 1) * transfer.bytes;
    default:
      return 0;
  }
}

}  // namespace zerort
