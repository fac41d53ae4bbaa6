#include "comm/transports/libfabric/libfabric_network.hpp"

#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "base/fail.hpp"
#include "comm/transports/libfabric/port.hpp"

namespace zerort {
namespace {

/// libfabric's tag holds ours, and above it the sender's rank: not every provider matches by
/// source.
constexpr int kTagBits = 24;
constexpr int kProbeTag = (1 << kTagBits) - 1;
constexpr int kAnyRank = -1;

// A provider does not say that a peer has gone. It tries to connect again, and meanwhile asks for
// every send to be repeated later. So a rank that waits long sends empty probes, and a peer counts
// as lost once its sends have been put off for a while, with too few in flight to fill any queue.
constexpr Seconds kFirstProbeAfter{0.5};
constexpr Seconds kLostAfter{1};
constexpr int kFewSends = 64;

using KeptMemory = std::shared_ptr<std::vector<std::shared_ptr<void>>>;

struct TaggedOperation {
  fi_context2 context;  // The provider's to use. Its address comes back with the completion.
  bool incoming;
  int peer;
  int tag;
  void* data;
  std::size_t bytes;
  KeptMemory memory;
  bool done = false;
};
using OperationHandle = std::shared_ptr<TaggedOperation>;

OperationHandle make_operation(bool incoming, Address other, const void* data, std::size_t bytes,
                               KeptMemory memory) {
  return std::make_shared<TaggedOperation>(TaggedOperation{
      {}, incoming, other.rank, other.tag, const_cast<void*>(data), bytes, std::move(memory)});
}

class LibfabricNetwork final : public Network,
                               public std::enable_shared_from_this<LibfabricNetwork> {
 public:
  LibfabricNetwork(int rank, const std::string& ip_address) : rank_(rank), port_(ip_address) {}

  const LibfabricPort& port() const { return port_; }
  void add_peers(const std::vector<LibfabricPort::Name>& names) {
    for (const LibfabricPort::Name& name : names) peers_.push_back({port_.insert(name)});
    listen(kProbeTag, 0);
  }

  std::unique_ptr<Transfers> open(std::vector<std::shared_ptr<void>> memory) override;
  int tags() const override { return kProbeTag; }

  std::optional<int> poll(std::span<std::byte> message, int tag) override {
    const std::lock_guard lock(mutex_);
    if (!mailboxes_.contains(tag)) listen(tag, message.size());
    progress();
    auto& arrived = mailboxes_[tag].arrived;
    if (arrived.empty()) return std::nullopt;
    const auto [sender, bytes] = std::move(arrived.front());
    arrived.pop_front();
    std::ranges::copy(bytes, message.begin());
    return sender;
  }

 private:
  friend class LibfabricTransfers;

  struct Peer {
    fi_addr_t address;
    bool connected = false;
    /// Why nothing more can be sent to it.
    std::string loss;
  };
  /// What the provider has put off, in order.
  struct Backlog {
    std::deque<OperationHandle> operations;
    Stopwatch stalled;
  };
  /// Takes in whatever comes under one tag, so that it does not hold the provider's buffers.
  struct Mailbox {
    std::vector<std::byte> buffer;
    std::deque<std::pair<int, std::vector<std::byte>>> arrived;
  };

  void listen(int tag, std::size_t bytes) {
    std::vector<std::byte>& buffer = mailboxes_[tag].buffer;
    buffer.resize(bytes);
    start(make_operation(true, {kAnyRank, tag}, buffer.data(), bytes, nullptr));
  }

  void start(OperationHandle operation) {
    const int lane = operation->incoming ? kAnyRank : operation->peer;
    Backlog& backlog = backlogs_[lane];
    backlog.operations.push_back(std::move(operation));
    if (drain(lane, backlog)) backlogs_.erase(lane);
  }

  /// A send that the provider has taken goes on, and keeps its memory until it ends.
  void abandon(const OperationHandle& operation) {
    for (auto& [lane, backlog] : backlogs_) std::erase(backlog.operations, operation);
    if (operation->incoming && posted_.contains(&operation->context)) {
      fi_cancel(&port_.endpoint()->fid, &operation->context);
    }
    operation->done = true;
  }

  /// Whether it is now empty.
  bool drain(int lane, Backlog& backlog) {
    for (; !backlog.operations.empty(); backlog.operations.pop_front()) {
      if (lane != kAnyRank && !peers_[lane].loss.empty()) return true;
      if (!post(backlog.operations.front())) break;
      backlog.stalled = {};
    }
    if (backlog.operations.empty()) return true;
    if (lane == kAnyRank || !peers_[lane].connected || sends_in_flight_ >= kFewSends) {
      backlog.stalled = {};
    } else if (backlog.stalled.elapsed() > kLostAfter) {
      peers_[lane].loss = "the connection has closed";
    }
    return false;
  }

  /// False if the provider puts it off.
  bool post(const OperationHandle& handle) {
    TaggedOperation& operation = *handle;
    const auto tag_from = [&](int sender) {
      return std::uint64_t{static_cast<unsigned>(sender)} << kTagBits | operation.tag;
    };
    const bool from_any = operation.peer == kAnyRank;
    const ssize_t code =
        operation.incoming
            ? fi_trecv(port_.endpoint(), operation.data, operation.bytes, nullptr, FI_ADDR_UNSPEC,
                       tag_from(from_any ? 0 : operation.peer), from_any ? ~0ULL << kTagBits : 0,
                       &operation.context)
            : fi_tsend(port_.endpoint(), operation.data, operation.bytes, nullptr,
                       peers_[operation.peer].address, tag_from(rank_), &operation.context);
    if (code == -FI_EAGAIN) return false;
    if (code != 0) {
      if (from_any) library_.check(code, "fi_trecv");
      peers_[operation.peer].loss = library_.describe(static_cast<int>(-code));
      return true;
    }
    posted_.emplace(&operation.context, handle);
    if (operation.incoming) return true;
    peers_[operation.peer].connected = true;
    ++sends_in_flight_;
    return true;
  }

  void progress() {
    // A read that finds nothing may still have taken a step of a long message's handshake.
    for (int empty_reads = 0; empty_reads < 2;) {
      fi_cq_tagged_entry entries[16];
      const ssize_t count = fi_cq_read(port_.completions(), entries, std::size(entries));
      if (count == -FI_EAGAIN) {
        ++empty_reads;
        continue;
      }
      if (count == -FI_EAVAIL) {
        fi_cq_err_entry error{};
        library_.check(fi_cq_readerr(port_.completions(), &error, 0), "fi_cq_readerr");
        finish({.op_context = error.op_context}, error.err);
        continue;
      }
      library_.check(count, "fi_cq_read");
      for (const fi_cq_tagged_entry& entry : std::span(entries, count)) finish(entry, 0);
    }
    for (auto each = backlogs_.begin(); each != backlogs_.end();) {
      each = drain(each->first, each->second) ? backlogs_.erase(each) : std::next(each);
    }
  }

  void finish(const fi_cq_tagged_entry& entry, int error) {
    const auto found = posted_.extract(entry.op_context);
    if (!found) return;  // An error that belongs to no operation.
    TaggedOperation& operation = *found.mapped();
    if (!operation.incoming) --sends_in_flight_;
    if (operation.peer == kAnyRank) {
      Mailbox& mailbox = mailboxes_[operation.tag];
      const std::uint64_t sender = entry.tag >> kTagBits;
      if (entry.len > 0 && sender < peers_.size()) {
        mailbox.arrived.emplace_back(
            sender, std::vector(mailbox.buffer.data(), mailbox.buffer.data() + entry.len));
      }
      start(found.mapped());
    } else if (error == 0) {
      operation.done = true;
    } else if (!operation.done) {
      peers_[operation.peer].loss = library_.describe(std::abs(error));
    }
  }

  const Libfabric& library_ = Libfabric::load();
  int rank_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::map<int, Mailbox> mailboxes_;
  /// By the peer that is sent to. All receives are under kAnyRank.
  std::map<int, Backlog> backlogs_;
  std::unordered_map<void*, OperationHandle> posted_;
  int sends_in_flight_ = 0;
  /// Last, so that it closes before the memory of unfinished operations goes.
  LibfabricPort port_;
};

class LibfabricTransfers final : public Transfers {
 public:
  LibfabricTransfers(std::shared_ptr<LibfabricNetwork> network, KeptMemory memory)
      : network_(std::move(network)), memory_(std::move(memory)) {}

  ~LibfabricTransfers() override {
    const std::lock_guard lock(network_->mutex_);
    for (const OperationHandle& operation : unfinished_) network_->abandon(operation);
  }

  void send(const void* data, std::int64_t bytes, Address to) override {
    start(make_operation(false, to, data, bytes, memory_));
  }
  void receive(void* data, std::int64_t bytes, int from, int tag) override {
    start(make_operation(true, {from, tag}, data, bytes, memory_));
  }

  bool test() override {
    const std::lock_guard lock(network_->mutex_);
    network_->progress();
    std::erase_if(unfinished_, [](const OperationHandle& each) { return each->done; });
    if (unfinished_.empty()) next_probe_ = kFirstProbeAfter;
    return unfinished_.empty();
  }

  std::set<int> awaited() const override {
    std::set<int> ranks;
    for (const OperationHandle& operation : unfinished_) ranks.insert(operation->peer);
    return ranks;
  }

  std::optional<Loss> find_loss(Seconds waited) override {
    const std::lock_guard lock(network_->mutex_);
    for (const OperationHandle& operation : unfinished_) {
      const std::string& loss = network_->peers_[operation->peer].loss;
      if (!operation->done && !loss.empty()) return Loss{operation->peer, loss};
    }
    if (waited < next_probe_) return std::nullopt;
    next_probe_ = 2 * waited;  // A rank that is merely late must not find thousands waiting.
    for (const int peer : awaited()) {
      network_->start(make_operation(false, {peer, kProbeTag}, nullptr, 0, nullptr));
    }
    return std::nullopt;
  }

 private:
  void start(OperationHandle operation) {
    const std::lock_guard lock(network_->mutex_);
    // A send to a rank that has gone closes the connection, with its last words unread.
    if (unfinished_.empty()) network_->progress();
    network_->start(unfinished_.emplace_back(std::move(operation)));
  }

  std::shared_ptr<LibfabricNetwork> network_;
  KeptMemory memory_;
  std::vector<OperationHandle> unfinished_;
  Seconds next_probe_ = kFirstProbeAfter;
};

std::unique_ptr<Transfers> LibfabricNetwork::open(std::vector<std::shared_ptr<void>> memory) {
  return std::make_unique<LibfabricTransfers>(
      shared_from_this(), std::make_shared<KeptMemory::element_type>(std::move(memory)));
}

}  // namespace

bool built_with_libfabric() { return true; }

std::shared_ptr<Network> libfabric_network(const Rendezvous& rendezvous,
                                           const std::string& ip_address) {
  std::shared_ptr<LibfabricNetwork> network;
  LibfabricPort::Name name{};
  rendezvous.together([&] {
    network = std::make_shared<LibfabricNetwork>(rendezvous.rank(), ip_address);
    name = network->port().name();
    const std::optional<int> far = rendezvous.first_beyond_loopback();
    if (far && network->port().is_on_loopback()) {
      fail(
          "libfabric would use the loopback, where rank {} cannot reach it; name another interface "
          "in {}",
          *far, kInterfaceVariable);
    }
  });
  const std::vector<LibfabricPort::Name> names = rendezvous.gather(name);
  rendezvous.together([&] { network->add_peers(names); });
  return network;
}

}  // namespace zerort
