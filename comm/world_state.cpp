#include "comm/world_state.hpp"

#include <utility>

#include "comm/cpu/cpu_communicator.hpp"
#include "comm/cuda/open_gpu.hpp"

namespace zerort {

struct WorldState::GpuSide {
  GpuSide(OpenGpu opened, const std::shared_ptr<Transport>& transport)
      : gpu(std::move(opened)),
        communicator(gpu.connect(transport)),
        side{*gpu.device, *communicator} {}

  OpenGpu gpu;
  std::unique_ptr<Communicator> communicator;
  Side side;
};

Stream WorldState::Side::background_stream() {
  if (!background) background = device.create_stream("world");
  return *background;
}

WorldState::WorldState(std::shared_ptr<Transport> group)
    : transport(std::move(group)),
      open(open_gpu),
      host_communicator_(std::make_unique<CpuCommunicator>(host_, transport)),
      host_side_{host_, *host_communicator_} {}

WorldState::~WorldState() {
  // First, so that peers see this rank leave only once its GPU has done its part.
  gpu_.reset();
  host_communicator_->cancel();
  host_.shut_down();
}

World WorldState::wrap(std::shared_ptr<Transport> transport) {
  return World(std::make_shared<WorldState>(std::move(transport)));
}

Transport& WorldState::idle_transport() {
  if (host_side_.background) host_.synchronize(*host_side_.background);
  return *transport;
}

WorldState::Side& WorldState::side(DeviceKind device) {
  if (device == DeviceKind::cpu) return host_side_;
  Transport& idle = idle_transport();  // A GPU's collective meets on the host first.
  if (!gpu_) gpu_ = std::make_unique<GpuSide>(open(idle), transport);
  return gpu_->side;
}

}  // namespace zerort
