#pragma once

#include <rdma/fabric.h>

#include <string_view>

namespace zerort {

/// The few functions of libfabric's that are not inline. It is loaded when a job first spans hosts,
/// so that no other job needs it installed.
struct Libfabric {
  /// Throws Error if it cannot be loaded.
  static const Libfabric& load();
  /// Throws CommunicationError, with libfabric's own words, if `code` is negative.
  void check(ssize_t code, std::string_view call) const;

  decltype(&fi_getinfo) get_info;
  decltype(&fi_dupinfo) copy_info;
  decltype(&fi_freeinfo) free_info;
  decltype(&fi_fabric) open_fabric;
  decltype(&fi_strerror) describe;
};

}  // namespace zerort
