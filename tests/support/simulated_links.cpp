#include "tests/support/simulated_links.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>

#include "comm/consensus.hpp"
#include "comm/cuda/peer_kernels.hpp"

namespace zerort::test {
namespace {

/// Every rank's copy of something that each has made.
template <class T>
std::vector<T> copy_from_all(Transport& transport, const T& mine) {
  std::vector<T> copies;
  for (const void* each : Consensus(transport).gather<const void*>("sharing", &mine)) {
    copies.push_back(*static_cast<const T*>(each));
  }
  transport.barrier("sharing");
  return copies;
}

/// The calls that the ranks' streams have come to. The simulation runs one thing at a time.
class Hub {
 public:
  struct Call {
    Transfer transfer;
    std::optional<NativeReduce> reduce;
    std::shared_ptr<std::size_t> unmatched;  ///< Of its group.

    auto shape() const {
      return std::tuple(transfer.kind, transfer.peer, transfer.bytes, reduce.has_value());
    }
  };

  explicit Hub(int ranks) : collectives_(ranks) {}

  void post(int rank, const Call& call) {
    if (broken) return;
    if (call.transfer.is_collective()) {
      collectives_[rank].push_back(call);
      return match_collective();
    }
    const bool sends = call.transfer.kind == Transfer::Kind::send;
    const int peer = call.transfer.peer;
    Pair& pair = pairs_[sends ? std::pair(rank, peer) : std::pair(peer, rank)];
    (sends ? pair.sends : pair.receives).push_back(call);
    match(pair);
  }

  /// A rank has aborted, and may free the memory of its calls.
  std::atomic<bool> broken = false;

 private:
  struct Pair {
    std::deque<Call> sends;
    std::deque<Call> receives;
  };

  static void finish(std::deque<Call>& calls) {
    --*calls.front().unmatched;
    calls.pop_front();
  }

  static void match(Pair& pair) {
    if (pair.sends.empty() || pair.receives.empty()) return;
    const Transfer& sent = pair.sends.front().transfer;
    const Transfer& received = pair.receives.front().transfer;
    if (sent.bytes != received.bytes) return;
    std::memcpy(received.data, sent.data, sent.bytes);
    finish(pair.sends);
    finish(pair.receives);
  }

  void match_collective() {
    const auto agrees = [&](const std::deque<Call>& calls) {
      return !calls.empty() && calls.front().shape() == collectives_[0].front().shape();
    };
    if (!std::ranges::all_of(collectives_, agrees)) return;
    for (int rank = 0; rank < std::ssize(collectives_); ++rank) {
      call_of(rank).reduce ? add_in_a_ring(rank) : gather(rank);
    }
    std::ranges::for_each(collectives_, finish);
  }

  const Call& call_of(int rank) const { return collectives_[rank].front(); }

  void gather(int rank) const {
    const auto& [kind, root, data, bytes] = call_of(rank).transfer;
    for (int from = 0; from < std::ssize(collectives_); ++from) {
      if (from == rank || (kind == Transfer::Kind::broadcast && from != root)) continue;
      const std::int64_t at = kind == Transfer::Kind::all_gather ? from * bytes : 0;
      std::memcpy(advance(data, DType::u8, at), advance(call_of(from).transfer.data, DType::u8, at),
                  bytes);
    }
  }

  /// As NCCL does it: scaled first, starting after the owner, and rounded at every hop.
  void add_in_a_ring(int owner) const {
    const auto ranks = static_cast<int>(collectives_.size());
    const NativeReduce& reduce = *call_of(owner).reduce;
    float factor = reduce.op == NativeReduce::Op::premultiplied_sum ? reduce.factor : 1;
    if (reduce.op == NativeReduce::Op::average) factor /= static_cast<float>(ranks);
    std::vector<float> total(reduce.count);
    std::vector<float> terms(reduce.count);
    const View result(reduce.result, reduce.type, {reduce.count});
    for (int hop = 1; hop <= ranks; ++hop) {
      void* all = call_of((owner + hop) % ranks).reduce->terms;
      convert(View(advance(all, reduce.type, owner * reduce.count), reduce.type, {reduce.count}),
              terms);
      for (std::size_t i = 0; i < total.size(); ++i) total[i] += terms[i] * factor;
      convert(total, result);
      convert(result, total);
    }
  }

  std::vector<std::deque<Call>> collectives_;  // By rank.
  std::map<std::pair<int, int>, Pair> pairs_;  // By sender and receiver.
};

class SimulatedLinks final : public Links {
 public:
  SimulatedLinks(SimulatedGpu& device, Transport& transport)
      : device_(device),
        rank_(transport.rank()),
        hub_(copy_from_all(transport, std::make_shared<Hub>(transport.size()))[0]) {}

  void transfer(std::span<const Transfer> transfers, Stream stream) override {
    std::vector<Hub::Call> calls;
    for (const Transfer& each : transfers) {
      ++(each.is_collective() ? device_.counts.gather_calls : device_.counts.reduce_calls);
      calls.push_back({each});
    }
    run_group(std::move(calls), stream);
  }
  void reduce(const NativeReduce& reduce, Stream stream) override {
    ++device_.counts.reduce_calls;
    const Transfer shape{Transfer::Kind::all_gather, 0, nullptr,
                         bytes_of(reduce.type, reduce.count)};
    run_group({{shape, reduce}}, stream);
  }
  std::optional<std::string> failure() override { return std::nullopt; }
  void abort() noexcept override {
    hub_->broken = true;
    *aborted_ = true;
  }

 private:
  void run_group(std::vector<Hub::Call> calls, Stream stream) {
    ++device_.counts.launches;
    const auto unmatched = std::make_shared<std::size_t>(calls.size());
    for (Hub::Call& call : calls) call.unmatched = unmatched;
    device_.launch(stream, [&gpu = device_, earlier = device_.nccl.issued++, hub = hub_,
                            rank = rank_, calls = std::move(calls)] {
      if (gpu.nccl.finished != earlier) gpu.alarm().raise("NCCL's calls have no one order");
      for (const Hub::Call& call : calls) hub->post(rank, call);
    });
    device_.launch(
        stream, [&gpu = device_] { ++gpu.nccl.finished; },
        [=, aborted = aborted_] { return *unmatched == 0 || *aborted; });
  }

  SimulatedGpu& device_;
  int rank_;
  std::shared_ptr<Hub> hub_;
  std::shared_ptr<std::atomic<bool>> aborted_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace

Fabric simulated_fabric(SimulatedGpu& device, const SimulatedOptions& options) {
  const auto open_links = [&device](const std::shared_ptr<Transport>& group) {
    return std::make_unique<SimulatedLinks>(device, *group);
  };
  const auto map_windows = [&device, mapped = options.peer_memory](
                               Transport& group, std::int64_t bytes, const Allocate& allocate) {
    if (!mapped) return std::vector<Buffer>();
    Buffer window;
    Consensus(group).together("the windows", [&] { window = allocate(bytes); });
    device.zero(window.data(), gpu::Peers::kFlagBytes, {});
    device.synchronize({});
    // A peer's window may outlast the ledger that has it, as a mapping would.
    std::vector<Buffer> windows = copy_from_all(group, device.last_allocated());
    windows[group.rank()] = window;
    return windows;
  };
  return {open_links, map_windows, options.inbox_bytes};
}

}  // namespace zerort::test
