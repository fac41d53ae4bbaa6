#include "comm/cuda/nccl_library.hpp"

#include <dlfcn.h>

#include <cstdlib>

#include "base/fail.hpp"

namespace zerort {
namespace {

constexpr const char* kNcclVariable = "ZERORT_NCCL_LIBRARY";
constexpr int kOldestNccl = NCCL_VERSION(2, 18, 1);

/// The handle is never closed: NCCL's threads may outlive its communicators.
void* open_nccl() {
  if (const char* path = std::getenv(kNcclVariable)) {
    if (void* library = dlopen(path, RTLD_NOW)) return library;
    fail<Error>("{} cannot be loaded: {}", kNcclVariable, dlerror());
  }
  // The name alone finds a copy that the program has loaded already.
  for (const char* path : {"libnccl.so.2", ZERORT_NCCL_AT_BUILD}) {
    if (void* library = dlopen(path, RTLD_NOW)) return library;
  }
  fail<Error>(
      "several GPUs need NCCL, and there is no libnccl.so.2 on the library path ({}); set "
      "{} to its path",
      dlerror(), kNcclVariable);
}

template <class Function>
void find_symbol(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) fail<Error>("NCCL has no {}; zerort needs version 2.18 or later", name);
}

}  // namespace

NcclLibrary NcclLibrary::load() {
  void* library = open_nccl();
  NcclLibrary nccl{};
  find_symbol(library, "ncclGetVersion", nccl.get_version);
  if (int version = 0; nccl.get_version(&version) != ncclSuccess || version < kOldestNccl) {
    fail<Error>("NCCL's version is {}; zerort needs {} or later", version, kOldestNccl);
  }
  find_symbol(library, "ncclGetErrorString", nccl.get_error_string);
  find_symbol(library, "ncclGetLastError", nccl.get_last_error);
  find_symbol(library, "ncclGetUniqueId", nccl.get_unique_id);
  find_symbol(library, "ncclCommInitRankConfig", nccl.init_rank_config);
  find_symbol(library, "ncclCommGetAsyncError", nccl.get_async_error);
  find_symbol(library, "ncclCommDestroy", nccl.destroy);
  find_symbol(library, "ncclCommAbort", nccl.abort);
  find_symbol(library, "ncclGroupStart", nccl.group_start);
  find_symbol(library, "ncclGroupEnd", nccl.group_end);
  find_symbol(library, "ncclSend", nccl.send);
  find_symbol(library, "ncclRecv", nccl.receive);
  find_symbol(library, "ncclBroadcast", nccl.broadcast);
  find_symbol(library, "ncclAllGather", nccl.all_gather);
  find_symbol(library, "ncclReduceScatter", nccl.reduce_scatter);
  find_symbol(library, "ncclRedOpCreatePreMulSum", nccl.create_premultiplied_sum);
  find_symbol(library, "ncclRedOpDestroy", nccl.destroy_op);
  return nccl;
}

}  // namespace zerort
