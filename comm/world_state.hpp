#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "comm/communicator.hpp"
#include "device/cpu/cpu_device.hpp"
#include "zerort/world.hpp"

namespace zerort {

struct OpenGpu;

/// What the copies of a World share.
struct WorldState {
  /// The collectives on one device's memory.
  struct Side {
    /// For the asynchronous ones. It is made when the first comes.
    Stream background_stream();

    Device& device;
    Communicator& communicator;
    std::optional<Stream> background;
  };

  explicit WorldState(std::shared_ptr<Transport> group);
  ~WorldState();

  static World wrap(std::shared_ptr<Transport> transport);
  static WorldState& of(const World& world) { return *world.state_; }

  /// The transport, once every asynchronous collective on the host has ended.
  Transport& idle_transport();
  /// Collective the first time that it is the GPU's.
  Side& side(DeviceKind device);

  std::shared_ptr<Transport> transport;
  /// open_gpu(), unless a test has a GPU of its own.
  std::function<OpenGpu(Transport&)> open;

 private:
  struct GpuSide;

  CpuDevice host_{true};
  std::unique_ptr<Communicator> host_communicator_;
  Side host_side_;
  std::unique_ptr<GpuSide> gpu_;
};

}  // namespace zerort
