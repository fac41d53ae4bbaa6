#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "comm/transport.hpp"

namespace zerort {

/// The collectives that a rank has given its GPU. Ranks compare these now and then, where a check
/// before each one would cost a meeting of all the hosts. Any thread may call it.
class CollectiveLog {
 public:
  /// Throws CommunicationError once the log has a failure.
  void add(const Tag& tag);
  /// Of all the tags so far, in their order.
  std::uint64_t hash() const;
  /// Collective. Throws CommunicationError with the first tags that differ. A rank that is only
  /// behind does not differ: the result then names it, on the ranks that are ahead.
  std::optional<std::string> compare(Transport& group) const;

  /// The collectives that are under way can never finish. The first cause is kept.
  void fail(const std::string& cause);
  std::optional<std::string> failure() const;

 private:
  struct Entry {
    Tag tag;
    std::uint64_t hash;
  };

  mutable std::mutex mutex_;
  std::deque<Entry> recent_;
  std::int64_t forgotten_ = 0;
  std::optional<std::string> failure_;
};

}  // namespace zerort
