#include "base/fail.hpp"
#include "comm/transports/libfabric/libfabric_network.hpp"

namespace zerort {

bool built_with_libfabric() { return false; }

std::shared_ptr<Network> libfabric_network(const Rendezvous& rendezvous,
                                           const std::string& /*ip_address*/) {
  fail<CommunicationError>(
      "ranks 0 and {} are on different hosts, but zerort was built without libfabric; install "
      "libfabric-dev, and build it again",
      *rendezvous.first_on_another_host());
}

}  // namespace zerort
