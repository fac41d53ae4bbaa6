#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "zerort/world.hpp"

namespace zerort::test {

/// The messages that a rank has sent to others so far, as hosts do whenever they meet.
using MessagesSent = std::function<std::int64_t()>;

/// World::run_threads(), where only ranks with equal `hosts` share memory. Between the others are
/// zerort's own algorithms, over a network that is this process's memory.
void run_on_hosts(const std::vector<int>& hosts,
                  const std::function<void(World&, const MessagesSent&)>& body);

/// So many ranks, in order on hosts of `ranks_per_host`.
std::vector<int> hosts_of(int ranks, int ranks_per_host);

}  // namespace zerort::test
