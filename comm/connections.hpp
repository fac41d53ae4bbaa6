#pragma once

#include <deque>
#include <map>
#include <memory>
#include <utility>

#include "base/groups.hpp"
#include "comm/communicator.hpp"
#include "comm/consensus.hpp"

namespace zerort {

/// An engine's way to each of its groups, opened when it is first asked for, which is collective.
/// Groups of the same ranks have one sequence of collectives.
class Connections {
 public:
  /// With `keeps_logs`, GPUs are in step only as far as compare_logs() finds.
  Connections(const std::shared_ptr<Transport>& everyone, Connect connect, Allocate inboxes,
              bool keeps_logs);

  Transport& everyone() const { return *everyone_; }
  Consensus consensus() const { return Consensus(everyone()); }
  /// For the host's memory. It is free only while the engine's streams are empty.
  Transport& transport(const RankGroup& group) { return *connection(group).transport; }
  /// It cannot sum in rank order, until it has been asked for as a reducer.
  Communicator& communicator(const RankGroup& group);
  Communicator& reducer(const RankGroup& group);
  /// Among the `members` of a group that this rank is one of, for an algorithm that works in
  /// levels. Null where those do not need one.
  Reducer* reducer(const RankGroup& group, std::span<const int> members, bool needed = true);

  /// For collectives that the caller makes in a group. Null if no logs are kept.
  std::shared_ptr<CollectiveLog> new_log(const RankGroup& group);
  /// Collective, and it waits for no GPU. Throws CommunicationError on every rank if any has given
  /// its GPU other collectives than its peers have.
  void compare_logs(const Tag& tag);

  void cancel() const noexcept;
  Seconds time_waiting() const;

 private:
  struct Connection {
    std::shared_ptr<Transport> transport;
    std::shared_ptr<CollectiveLog> log;
    std::unique_ptr<Communicator> communicator;
  };
  struct Level {
    std::shared_ptr<Transport> transport;
    std::unique_ptr<Reducer> reducer;
  };
  struct GroupLog {
    Transport& group;
    std::shared_ptr<CollectiveLog> log;
  };

  Connection& connection(const RankGroup& group);
  void name_difference(const Tag& tag) const;

  std::shared_ptr<Transport> everyone_;
  Connect connect_;
  Allocate inboxes_;
  bool keeps_logs_;
  std::map<std::pair<int, int>, Connection> groups_;  // By size and stride.
  std::deque<Level> levels_;
  std::deque<GroupLog> logs_;
};

}  // namespace zerort
