#include "tests/support/simulated_hosts.hpp"

#include <cstring>
#include <list>
#include <map>
#include <mutex>

#include "comm/transports/network/network_transport.hpp"
#include "comm/world/world_state.hpp"

namespace zerort::test {
namespace {

/// A rank's side of the network.
struct Port {
  /// The first message under `tag` from a rank, or from any. Returns its sender.
  std::optional<int> take(int tag, std::optional<int> from, void* data) {
    const std::lock_guard lock(mutex);
    const auto found = arrived.lower_bound({tag, from.value_or(0)});
    if (found == arrived.end()) return std::nullopt;
    const auto [its_tag, sender] = found->first;
    if (its_tag != tag || sender != from.value_or(sender)) return std::nullopt;
    std::memcpy(data, found->second.data(), found->second.size());
    arrived.erase(found);
    return sender;
  }

  std::mutex mutex;
  std::multimap<std::pair<int, int>, std::string> arrived;  // By tag and sender, in order.
  std::atomic<std::int64_t> sent = 0;
};

class MemoryNetwork final : public Network, public Transfers {
 public:
  MemoryNetwork(std::vector<Port>& ports, int rank) : ports_(ports), rank_(rank) {}

  std::unique_ptr<Transfers> open(std::vector<std::shared_ptr<void>> /*memory*/) override {
    return std::make_unique<MemoryNetwork>(ports_, rank_);
  }
  std::optional<int> poll(std::span<std::byte> message, int tag) override {
    return ports_[rank_].take(tag, std::nullopt, message.data());
  }
  int tags() const override { return 100; }

  void send(const void* data, std::int64_t bytes, Address to) override {
    ++ports_[rank_].sent;
    const std::lock_guard lock(ports_[to.rank].mutex);
    ports_[to.rank].arrived.emplace(std::pair(to.tag, rank_),
                                    std::string(static_cast<const char*>(data), bytes));
  }
  void receive(void* data, std::int64_t /*bytes*/, int from, int tag) override {
    receives_.push_back({data, from, tag});
  }
  bool test() override {
    receives_.remove_if([&](const Receive& each) {
      return ports_[rank_].take(each.tag, each.from, each.data).has_value();
    });
    return receives_.empty();
  }
  std::set<int> awaited() const override {
    std::set<int> ranks;
    for (const Receive& each : receives_) ranks.insert(each.from);
    return ranks;
  }

 private:
  struct Receive {
    void* data;
    int from;
    int tag;
  };

  std::vector<Port>& ports_;
  int rank_;
  std::list<Receive> receives_;
};

}  // namespace

void run_on_hosts(const std::vector<int>& hosts,
                  const std::function<void(World&, const MessagesSent&)>& body) {
  const auto ranks = static_cast<int>(hosts.size());
  std::vector<Port> ports(ranks);
  World::run_threads(ranks, [&](World& threads) {
    const int rank = threads.rank();
    const auto endpoint =
        std::make_shared<Endpoint>(std::make_shared<MemoryNetwork>(ports, rank), rank, ranks);
    const int tag = endpoint->new_address().tag;
    NetworkGroup group{endpoint, rank, {}, hosts};
    for (int member = 0; member < ranks; ++member) group.members.push_back({member, tag});
    auto& all = static_cast<ShmTransport&>(*WorldState::of(threads).transport);
    World world = WorldState::wrap(
        std::make_shared<NetworkTransport>(std::move(group), all.split_host(hosts[rank], 0)));
    body(world, [&] { return ports[rank].sent.load(); });
  });
}

std::vector<int> hosts_of(int ranks, int ranks_per_host) {
  std::vector<int> hosts(ranks);
  for (int rank = 0; rank < ranks; ++rank) hosts[rank] = rank / ranks_per_host;
  return hosts;
}

}  // namespace zerort::test
