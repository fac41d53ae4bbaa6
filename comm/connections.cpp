#include "comm/connections.hpp"

#include <numeric>

#include "zerort/error.hpp"

namespace zerort {

Connections::Connections(const std::shared_ptr<Transport>& everyone, Connect connect,
                         Allocate inboxes, bool keeps_logs)
    : everyone_(everyone),
      connect_(std::move(connect)),
      inboxes_(std::move(inboxes)),
      keeps_logs_(keeps_logs) {
  groups_[{everyone->size(), 1}].transport = everyone;
}

Connections::Connection& Connections::connection(const RankGroup& group) {
  const std::pair key(group.size, group.stride);
  if (!groups_.contains(key)) groups_[key] = {everyone_->subgroup(group.job_ranks())};
  return groups_[key];
}

Communicator& Connections::communicator(const RankGroup& group) {
  Connection& own = connection(group);
  if (!own.communicator) {
    own.log = new_log(group);
    own.communicator = connect_(own.transport, own.log);
  }
  return *own.communicator;
}

Communicator& Connections::reducer(const RankGroup& group) {
  communicator(group).open_inboxes(inboxes_);
  return communicator(group);
}

Reducer* Connections::reducer(const RankGroup& group, std::span<const int> members, bool needed) {
  Communicator& whole = communicator(group);
  Level& level = levels_.emplace_back(Level{transport(group).subgroup(members)});
  Consensus(transport(group)).together("the start of a level of reduction", [&] {
    if (!needed) return;
    level.reducer = whole.reducer_for(level.transport);
    level.reducer->open_inboxes(inboxes_);
  });
  return level.reducer.get();
}

std::shared_ptr<CollectiveLog> Connections::new_log(const RankGroup& group) {
  if (!keeps_logs_ || group.size == 1) return nullptr;
  return logs_.emplace_back(GroupLog{transport(group), std::make_shared<CollectiveLog>()}).log;
}

void Connections::compare_logs(const Tag& tag) {
  if (logs_.empty()) return;
  // Then a rank that has made too few differs too, whichever threads made them.
  for (const auto& [key, own] : groups_) {
    if (own.log) own.log->add(tag);
  }
  // Two groups of a kind need not do the same, so only each one's members must agree. Their terms
  // then add up to 0, and one number a rank serves all the groups.
  std::uint64_t term = 0;
  for (std::size_t index = 0; index < logs_.size(); ++index) {
    const auto& [group, log] = logs_[index];
    const std::uint64_t salt = 2 * (group.job_rank(0) * logs_.size() + index) + 1;
    term +=
        salt * log->hash() * static_cast<std::uint64_t>(group.rank() == 0 ? 1 - group.size() : 1);
  }
  try {
    const std::vector<std::uint64_t> terms = consensus().gather(tag, term);
    if (std::reduce(terms.begin(), terms.end()) != 0) name_difference(tag);
  } catch (const CommunicationError& error) {
    // A rank that has not come may be waiting for its GPU, because of a difference.
    std::string cause = error.what();
    for (const auto& [key, own] : groups_) {
      if (own.log) cause = own.communicator->break_off(cause);
    }
    for (const GroupLog& each : logs_) each.log->fail(cause);
    throw CommunicationError(cause);
  }
}

void Connections::name_difference(const Tag& tag) const {
  std::string found;
  for (const GroupLog& each : logs_) {
    try {
      // What another thread of the caller's has begun, its peers may just not have got to.
      const std::optional<CollectiveLog::Lag> lag = each.log->compare(each.group);
      if (lag && lag->caller == std::this_thread::get_id() && found.empty()) {
        found = fmt::format("the ranks are out of step: {}", lag->description);
      }
    } catch (const CommunicationError& error) {
      if (found.empty()) found = error.what();
    }
  }
  for (const std::string& difference : consensus().gather_text(tag, found)) {
    if (!difference.empty()) throw CommunicationError(difference);
  }
}

void Connections::cancel() const noexcept {
  for (const auto& [key, own] : groups_) {
    if (own.communicator) own.communicator->cancel();
  }
  for (const Level& level : levels_) level.transport->cancel();
}

Seconds Connections::time_waiting() const {
  Seconds waited{};
  for (const auto& [key, own] : groups_) waited += own.transport->time_waiting();
  for (const Level& level : levels_) waited += level.transport->time_waiting();
  return waited;
}

}  // namespace zerort
