#pragma once

#include <memory>
#include <string>

#include "comm/transports/network/network.hpp"
#include "comm/transports/shm/rendezvous.hpp"

namespace zerort {

bool built_with_libfabric();

/// Collective. `ip_address` is one of this host's that the others are known to reach, or empty.
std::shared_ptr<Network> libfabric_network(const Rendezvous& rendezvous,
                                           const std::string& ip_address);

}  // namespace zerort
