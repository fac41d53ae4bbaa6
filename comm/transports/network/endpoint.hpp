#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/origin.hpp"
#include "comm/transports/failures.hpp"
#include "comm/transports/network/network.hpp"

namespace zerort {

/// A rank's word that it takes no further part in a group.
struct Farewell {
  int rank;
  /// The group's operations that it saw through. Those can still end well for the others.
  std::uint64_t operations;
  /// Empty if it simply left.
  std::string failure;
};

/// What all of a rank's groups share: the network, and the notices by which ranks that share no
/// memory learn of each other's errors and departures. Any thread may call it.
class Endpoint {
 public:
  Endpoint(std::shared_ptr<Network> network, int rank, int size);

  Network& network() const { return *network_; }
  /// For a new group's messages. Each rank picks its own tag, so that making a group takes no call
  /// of the library's that could hang.
  Address new_address();

  // Neither waits.
  void report_error(std::string_view cause) noexcept;
  /// To a group's members it is a farewell, whose `text` is the failure.
  void notify(std::span<const Address> to, std::uint64_t operations,
              std::string_view text) noexcept;
  void summon(std::span<const Address> members) noexcept { notify(members, kSummons, {}); }

  bool summoned(const Address& mine);
  /// A farewell that leaves a group's next operation after `operations` without a member.
  std::optional<Farewell> find_farewell(const Address& mine, std::uint64_t operations);
  Suspect suspect(int rank);

  std::atomic<std::int64_t> network_bytes = 0;

 private:
  struct Notice;
  /// In the place of a farewell's operations.
  static constexpr std::uint64_t kSummons = UINT64_MAX;

  void collect();

  Origin origin_;
  std::shared_ptr<Network> network_;
  int rank_;
  std::vector<Address> everyone_;
  std::atomic<int> tags_ = 0;
  std::mutex mutex_;
  std::list<std::unique_ptr<Transfers>> sent_;
  std::vector<std::string> last_errors_;
  std::multimap<int, Farewell> farewells_;
  std::set<int> summoned_groups_;
};

}  // namespace zerort
