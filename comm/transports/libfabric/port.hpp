#pragma once

#include <rdma/fi_endpoint.h>

#include <array>
#include <memory>
#include <string>

#include "comm/transports/libfabric/library.hpp"

namespace zerort {

/// Names the network interface or adapter, as `fi_info` lists it under "domain".
inline constexpr const char* kInterfaceVariable = "ZERORT_INTERFACE";

/// A reliable, tagged endpoint of libfabric's, and the objects that it stands on.
class LibfabricPort {
 public:
  /// What other ranks need in order to reach it.
  struct Name {
    std::array<char, 32> provider;
    std::array<std::byte, FI_NAME_MAX> address;
  };

  /// On libfabric's first provider. Of its interfaces, the one with `ip_address` is preferred.
  explicit LibfabricPort(const std::string& ip_address);

  bool is_on_loopback() const;
  Name name() const;
  fi_addr_t insert(const Name& peer) const;
  fid_ep* endpoint() const { return endpoint_.get(); }
  fid_cq* completions() const { return completions_.get(); }

 private:
  struct Close {
    template <class Object>
    void operator()(Object* object) const {
      fi_close(&object->fid);
    }
  };
  template <class Object>
  using Owned = std::unique_ptr<Object, Close>;

  const Libfabric& library_ = Libfabric::load();
  std::unique_ptr<fi_info, decltype(&fi_freeinfo)> offers_{nullptr, library_.free_info};
  fi_info* chosen_ = nullptr;
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  Owned<fid_av> addresses_;
  Owned<fid_cq> completions_;
  Owned<fid_ep> endpoint_;
};

}  // namespace zerort
