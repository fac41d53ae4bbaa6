#include "runtime/allocator.hpp"

#include "base/fail.hpp"
#include "device/cpu/host_memory.hpp"
#include "runtime/planning/fitting.hpp"

namespace zerort {
namespace {

Buffer from_caller(const EngineOptions& options, const Device& device, std::int64_t bytes) {
  Buffer buffer{options.allocate(bytes)};
  if (!buffer.memory) fail<MemoryError>("EngineOptions::allocate returned null");
  if (reinterpret_cast<std::uintptr_t>(buffer.data()) % kAlignment != 0) {
    fail("EngineOptions::allocate returned memory that is not {}-byte aligned", kAlignment);
  }
  try {
    device.check_address(buffer.data());
  } catch (const InputError& error) {
    fail("EngineOptions::allocate returned memory that cannot be used: {}", error.what());
  }
  return buffer;
}

}  // namespace

Allocator make_allocator(const Job& job, const EngineOptions& options, Ledger& ledger,
                         Device& device, Connections& connections) {
  const Transport& everyone = connections.everyone();
  Communicator& peers = connections.communicator(job.groups.data);
  // Only ranks that gather together know when the others have done with a buffer.
  Communicator& gatherers = connections.communicator(job.groups.weights.value_or(job.groups.data));
  const Allocate plain = [&](std::int64_t bytes) {
    if (options.allocate) return from_caller(options, device, bytes);
    try {
      return device.allocate(bytes);
    } catch (const MemoryError& error) {
      if (device.is_host()) throw;
      fail<MemoryError>(
          "{}; {}", error.what(),
          what_would_fit(job.settings, job.model, cluster_of(everyone),
                         {device.free_bytes() + ledger.device_bytes(), available_memory().bytes}));
    }
  };
  return [&, plain](MemoryKind kind, std::string label) {
    const Allocate source = [&, plain, kind](std::int64_t bytes) {
      if (kind == MemoryKind::peer_visible) return peers.allocate_peer_visible(bytes, plain);
      if (kind == MemoryKind::per_host) return gatherers.allocate_per_host(bytes, plain);
      if (kind == MemoryKind::pinned) return device.allocate_host(bytes);
      return kind == MemoryKind::pageable ? allocate_private(bytes) : plain(bytes);
    };
    return ledger.account(std::move(label), source,
                          kind < MemoryKind::pinned ? Side::device : Side::host);
  };
}

}  // namespace zerort
