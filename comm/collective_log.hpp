#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "comm/transport.hpp"

namespace zerort {

/// Collective. Throws CommunicationError unless all the ranks have this tag and this signature.
void require_same_collective(Transport& group, const Tag& tag, std::uint64_t signature);

/// The collectives that a rank has given its GPU. Ranks compare these now and then, where a check
/// before each one would cost a meeting of all the hosts. Any thread may call it.
class CollectiveLog {
 public:
  /// The first collective that another rank has yet to come to.
  struct Lag {
    std::string description;
    std::thread::id caller;  ///< On this rank.
  };

  /// Throws CommunicationError once the log has a failure.
  void add(const Tag& tag, std::uint64_t signature = 0);
  /// Of all of them so far, in their order.
  std::uint64_t hash() const;
  /// Collective. Throws CommunicationError with the first tags that differ. A rank that is only
  /// behind does not differ: the result then names it, on the ranks that are ahead.
  std::optional<Lag> compare(Transport& group) const;

  /// The collectives that are under way can never finish. The first cause is kept.
  void fail(const std::string& cause);
  std::optional<std::string> failure() const;

 private:
  struct Entry {
    Tag tag;
    std::uint64_t signature;
    std::thread::id caller;
    std::uint64_t hash;
  };

  mutable std::mutex mutex_;
  std::deque<Entry> recent_;
  std::int64_t forgotten_ = 0;
  std::optional<std::string> failure_;
};

}  // namespace zerort
