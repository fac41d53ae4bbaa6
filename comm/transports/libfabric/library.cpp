#include "comm/transports/libfabric/library.hpp"

#include <dlfcn.h>

#include <csignal>
#include <map>

#include "base/fail.hpp"

namespace zerort {
namespace {

/// Debian's build brings in PSM, whose loading replaces the handlers of these signals with one that
/// exits. The program's own may have a checkpoint to save.
void* open_keeping_handlers(const char* name) {
  std::map<int, struct sigaction> handlers;
  for (const int number : {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT}) {
    sigaction(number, nullptr, &handlers[number]);
  }
  void* library = dlopen(name, RTLD_NOW);
  for (const auto& [number, handler] : handlers) sigaction(number, &handler, nullptr);
  return library;
}

Libfabric open_libfabric() {
  void* library = open_keeping_handlers("libfabric.so.1");
  if (library == nullptr) {
    fail<Error>("a job on several hosts needs libfabric, which is Debian's package libfabric1: {}",
                dlerror());
  }
  const auto find = [&]<class Function>(const char* name, Function& function) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) fail<Error>("libfabric has no {}", name);
  };
  Libfabric found{};
  find("fi_getinfo", found.get_info);
  find("fi_dupinfo", found.copy_info);
  find("fi_freeinfo", found.free_info);
  find("fi_fabric", found.open_fabric);
  find("fi_strerror", found.describe);
  return found;
}

}  // namespace

const Libfabric& Libfabric::load() {
  static const Libfabric library = open_libfabric();
  return library;
}

void Libfabric::check(ssize_t code, std::string_view call) const {
  if (code < 0) fail<CommunicationError>("{} failed: {}", call, describe(static_cast<int>(-code)));
}

}  // namespace zerort
