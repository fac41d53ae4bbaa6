#include "comm/transports/libfabric/port.hpp"

#include <fmt/format.h>
#include <netdb.h>
#include <rdma/fi_cm.h>

#include <cstdlib>
#include <cstring>
#include <set>

#include "base/fail.hpp"

namespace zerort {
namespace {

/// Best first.
fi_info* find_offers(const Libfabric& library) {
  const std::unique_ptr<fi_info, decltype(&fi_freeinfo)> hints(library.copy_info(nullptr),
                                                               library.free_info);
  if (!hints) throw std::bad_alloc();
  hints->caps = FI_TAGGED | FI_LOCAL_COMM | FI_REMOTE_COMM;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  // Without FI_MR_LOCAL, a provider that needs registered memory registers it by itself.
  hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  fi_info* offers = nullptr;
  const int code = library.get_info(FI_VERSION(1, 9), nullptr, nullptr, 0, hints.get(), &offers);
  if (code == -FI_ENODATA) {
    fail<CommunicationError>(
        "libfabric has no provider of tagged messages between hosts here; see `fi_info` and "
        "FI_PROVIDER");
  }
  library.check(code, "fi_getinfo");
  return offers;
}

/// Empty for a provider with another kind of address.
std::string ip_address_of(const fi_info& offer) {
  char text[NI_MAXHOST] = {};
  if (offer.addr_format == FI_SOCKADDR_IN || offer.addr_format == FI_SOCKADDR_IN6) {
    getnameinfo(static_cast<const sockaddr*>(offer.src_addr), offer.src_addrlen, text, sizeof text,
                nullptr, 0, NI_NUMERICHOST);
  }
  return text;
}

fi_info* choose_offer(fi_info* offers, const std::string& ip_address) {
  const char* interface = std::getenv(kInterfaceVariable);
  if (interface != nullptr && *interface == '\0') interface = nullptr;
  std::set<std::string> interfaces;
  fi_info* first = nullptr;
  for (fi_info* offer = offers; offer != nullptr; offer = offer->next) {
    const std::string_view domain = offer->domain_attr->name;
    interfaces.emplace(domain);
    if (interface != nullptr && domain != interface) continue;
    if (first == nullptr) first = offer;
    if (std::strcmp(offer->fabric_attr->prov_name, first->fabric_attr->prov_name) != 0) continue;
    if (!ip_address.empty() && ip_address_of(*offer) == ip_address) return offer;
  }
  if (first == nullptr) {
    fail("{} is {}, but libfabric has only {}", kInterfaceVariable, interface,
         fmt::join(interfaces, ", "));
  }
  if (interface == nullptr && ip_address_of(*first) == "127.0.0.1") {
    fail<CommunicationError>(
        "libfabric finds no interface running but the loopback; if all ranks share that, set {}=lo",
        kInterfaceVariable);
  }
  return first;
}

}  // namespace

LibfabricPort::LibfabricPort(const std::string& ip_address) {
  offers_.reset(find_offers(library_));
  chosen_ = choose_offer(offers_.get(), ip_address);
  const auto make = [&]<class Object>(Owned<Object>& owner, const char* call, const auto& open) {
    Object* object = nullptr;
    library_.check(open(&object), call);
    owner.reset(object);
  };
  fi_av_attr table{.type = chosen_->domain_attr->av_type};
  fi_cq_attr queue{.format = FI_CQ_FORMAT_TAGGED};
  make(fabric_, "fi_fabric",
       [&](auto made) { return library_.open_fabric(chosen_->fabric_attr, made, nullptr); });
  make(domain_, "fi_domain",
       [&](auto made) { return fi_domain(fabric_.get(), chosen_, made, nullptr); });
  make(addresses_, "fi_av_open",
       [&](auto made) { return fi_av_open(domain_.get(), &table, made, nullptr); });
  make(completions_, "fi_cq_open",
       [&](auto made) { return fi_cq_open(domain_.get(), &queue, made, nullptr); });
  make(endpoint_, "fi_endpoint",
       [&](auto made) { return fi_endpoint(domain_.get(), chosen_, made, nullptr); });
  library_.check(fi_ep_bind(endpoint(), &addresses_->fid, 0), "fi_ep_bind");
  library_.check(fi_ep_bind(endpoint(), &completions_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  const int code = fi_enable(endpoint());
  if (code == -FI_EADDRINUSE) {
    fail<CommunicationError>(
        "libfabric finds no free port; FI_TCP_PORT_LOW_RANGE and FI_TCP_PORT_HIGH_RANGE must leave "
        "one for each rank of a host");
  }
  library_.check(code, "fi_enable");
}

bool LibfabricPort::is_on_loopback() const {
  const std::string address = ip_address_of(*chosen_);
  return address.starts_with("127.") || address == "::1";
}

LibfabricPort::Name LibfabricPort::name() const {
  Name name{};
  std::string_view(chosen_->fabric_attr->prov_name)
      .copy(name.provider.data(), name.provider.size() - 1);
  std::size_t bytes = name.address.size();
  library_.check(fi_getname(&endpoint_->fid, name.address.data(), &bytes), "fi_getname");
  return name;
}

fi_addr_t LibfabricPort::insert(const Name& peer) const {
  if (const Name own = name(); own.provider != peer.provider) {
    fail<CommunicationError>(
        "libfabric chose {} here, and {} for another rank; choose one with FI_PROVIDER",
        own.provider.data(), peer.provider.data());
  }
  fi_addr_t address = FI_ADDR_NOTAVAIL;
  if (fi_av_insert(addresses_.get(), peer.address.data(), 1, &address, 0, nullptr) != 1) {
    fail<CommunicationError>("libfabric cannot use another rank's address; set {}",
                             kInterfaceVariable);
  }
  return address;
}

}  // namespace zerort
