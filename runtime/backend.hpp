#pragma once

#include <functional>
#include <memory>

#include "comm/communicator.hpp"
#include "comm/kernels/kernels.hpp"
#include "device/disk.hpp"
#include "memory/timeline.hpp"
#include "optimizer/update_kernels.hpp"

namespace zerort {

/// All that differs between one kind of device and another.
struct Backend {
  std::unique_ptr<Device> device;
  std::unique_ptr<Kernels> kernels;
  std::unique_ptr<UpdateKernels> updates;
  Connect connect;
  /// The engine's profile, to which communicators may add their collectives.
  std::shared_ptr<Timeline> timeline = std::make_shared<Timeline>();
  std::unique_ptr<Disk> disk = std::make_unique<Disk>();
};

/// An engine's two streams.
struct Streams {
  /// Only after this may the host use a transport, or touch the state.
  void drain() const {
    device.synchronize(reduce);
    device.synchronize(gather);
  }
  /// For a reduction's part between hosts. A GPU's links take that in turn with the gathers anyway,
  /// so on their stream it holds up nothing more, and the next reduction can start beside it.
  Stream network() const { return device.is_host() ? reduce : gather; }

  Device& device;
  Stream reduce = device.create_stream("reduce");  ///< The update's too.
  Stream gather = device.create_stream("gather");
};

struct BackendOptions {
  DeviceKind device;
  /// All the ranks, which choose their GPUs together.
  Transport& ranks;
  int threads;
  /// Whether communication should run beside the caller's work.
  bool overlap;
};

using MakeBackend = std::function<Backend(const BackendOptions&)>;

/// Collective.
Backend make_backend(const BackendOptions& options);

}  // namespace zerort
