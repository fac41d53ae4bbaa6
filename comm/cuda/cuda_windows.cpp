#include "comm/cuda/cuda_windows.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <thread>
#include <tuple>

#include "comm/consensus.hpp"
#include "comm/cuda/peer_kernels.hpp"

namespace zerort {
namespace {

struct WindowOffer {
  bool made = false;
  pid_t process = 0;
  char bus_id[32] = {};
  cudaIpcMemHandle_t handle{};
};

/// CUDA's memory model orders flags between two GPUs only where their link has native atomics,
/// which NVLink does and PCIe does not.
bool well_linked(int gpu, const WindowOffer& offer) {
  int peer = 0;
  if (cudaDeviceGetByPCIBusId(&peer, offer.bus_id) != cudaSuccess || peer == gpu) return false;
  return std::ranges::all_of(
      std::initializer_list{cudaDevP2PAttrAccessSupported, cudaDevP2PAttrNativeAtomicSupported},
      [&](cudaDeviceP2PAttr attribute) {
        int value = 0;
        return cudaDeviceGetP2PAttribute(&value, attribute, gpu, peer) == cudaSuccess && value != 0;
      });
}

Buffer open_window(int gpu, const WindowOffer& offer) {
  void* data = nullptr;
  if (offer.process == getpid() || !well_linked(gpu, offer) ||
      cudaIpcOpenMemHandle(&data, offer.handle, cudaIpcMemLazyEnablePeerAccess) != cudaSuccess) {
    return {};
  }
  return {{data, [gpu](void* mapped) {
             const CurrentGpu current(gpu);
             cudaIpcCloseMemHandle(mapped);
           }}};
}

/// CUDA forbids freeing memory that another process has mapped, and a destructor cannot ask its
/// peers. So each counts itself out in shared memory, and frees its window only if all soon have.
struct Mapping {
  Mapping(int members, Buffer shared) : ranks(members), counter(std::move(shared)) {}
  ~Mapping() {
    opened.clear();
    ++closed();
    for (int naps = 0; naps < 1000 && closed() < ranks; ++naps) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (closed() < ranks) std::ignore = own.release();  // It goes with the process.
  }
  std::atomic_ref<int> closed() const {
    return std::atomic_ref(*reinterpret_cast<int*>(counter.data()));
  }

  int ranks;
  Buffer counter;
  std::unique_ptr<Buffer> own = std::make_unique<Buffer>();
  std::vector<Buffer> opened;
};

}  // namespace

std::vector<Buffer> map_peer_windows(CudaDevice& device, Transport& transport, std::int64_t bytes,
                                     const Allocate& allocate) {
  const int ranks = transport.size();
  const Tag tag = "the mapping of the GPUs' memory";
  const Consensus consensus(transport);
  const CurrentGpu current(device.ordinal());
  const auto mapping = std::make_shared<Mapping>(ranks, transport.allocate_per_host(kAlignment));
  if (transport.rank() == 0) mapping->closed() = 0;
  Buffer& own = *mapping->own;

  WindowOffer offer{.process = getpid()};
  consensus.together(tag, [&] {
    const char* wanted = std::getenv("ZERORT_PEER_MEMORY");
    if (wanted != nullptr && std::string_view(wanted) == "0") return;
    own = allocate(bytes);
    device.zero(own.data(), gpu::Peers::kFlagBytes, {});
    device.synchronize({});
    offer.made =
        cudaDeviceGetPCIBusId(offer.bus_id, sizeof offer.bus_id, device.ordinal()) == cudaSuccess &&
        cudaIpcGetMemHandle(&offer.handle, own.data()) == cudaSuccess;
  });
  const std::vector<WindowOffer> offers = consensus.gather(tag, offer);
  if (!std::ranges::all_of(offers, &WindowOffer::made)) return {};

  std::vector<Buffer> windows;
  for (int peer = 0; peer < ranks; ++peer) {
    const Buffer& window =
        peer == transport.rank()
            ? own
            : mapping->opened.emplace_back(open_window(device.ordinal(), offers[peer]));
    windows.push_back({{mapping, window.data()}});
  }
  const int mapped = std::ranges::all_of(windows, &Buffer::data) ? 1 : 0;
  if (std::ranges::min(consensus.gather(tag, mapped)) == 0) return {};
  return windows;
}

}  // namespace zerort
