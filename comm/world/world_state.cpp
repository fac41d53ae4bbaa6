#include "comm/world/world_state.hpp"

#include <utility>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "comm/cpu/cpu_communicator.hpp"
#include "comm/cuda/open_gpu.hpp"

namespace zerort {
namespace {

constexpr const char* kContended =
    "two threads used one World at the same time, so it can no longer be used; give each thread a "
    "group of its own, from split()";

}  // namespace

struct WorldState::GpuSide {
  GpuSide(OpenGpu opened, const WorldState& world)
      : gpu(std::move(opened)),
        communicator(gpu.connect(world.transport, world.log_)),
        side{*gpu.device, *communicator} {
    communicator->open_inboxes([this](std::int64_t bytes) {
      try {
        return gpu.device->allocate(bytes);
      } catch (const MemoryError& error) {
        fail<MemoryError>("out of memory for {} of inboxes: {}", format_bytes(bytes), error.what());
      }
    });
  }

  OpenGpu gpu;
  std::unique_ptr<Communicator> communicator;
  Side side;
};

Stream WorldState::Side::background_stream() {
  if (!background) background = device.create_stream("world");
  return *background;
}

WorldState::WorldState(std::shared_ptr<Transport> group, std::shared_ptr<CollectiveLog> log)
    : transport(std::move(group)),
      open(open_gpu),
      log_(std::move(log)),
      host_communicator_(std::make_unique<CpuCommunicator>(host_, transport)),
      host_side_{host_, *host_communicator_} {}

WorldState::~WorldState() {
  // First, so that peers see this rank leave only once its GPU has done its part.
  gpu_.reset();
  host_communicator_->cancel();
  host_.shut_down();
}

World WorldState::wrap(std::shared_ptr<Transport> transport, std::shared_ptr<CollectiveLog> log) {
  return World(make_process_local<WorldState>(std::move(transport), std::move(log)));
}

WorldState& WorldState::of(const World& world) {
  if (!world.state_) fail("this World has been moved from");
  return *world.state_;
}

std::shared_ptr<Transport> WorldState::split(int color, int key) {
  std::shared_ptr<Transport> group;
  in_turn("a split", [&] { group = drained_transport().split(color, key); });
  return group;
}

WorldState::Turn::Turn(WorldState& world, std::string_view name) : world_(world) {
  world_.origin.check(name);
  if (world_.callers_++ == 0) return;
  if (!world_.contended_.exchange(true)) world_.transport->report_error(kContended);
  world_.transport->cancel();
}

WorldState::Turn::~Turn() {
  if (--world_.callers_ > 0 || !world_.contended_ || world_.peers_told_.exchange(true)) return;
  // Peers learn of a cancellation when an operation fails by it, which this one does at once.
  try {
    world_.drained_transport().barrier("a collective");
  } catch (const std::exception&) {
    return;
  }
}

void WorldState::check_uncontended() const {
  if (contended_) throw CommunicationError(kContended);
}

Transport& WorldState::drained_transport() {
  if (host_side_.background) host_.synchronize(*host_side_.background);
  return *transport;
}

WorldState::Side& WorldState::side(DeviceKind device) {
  if (device == DeviceKind::cpu) return host_side_;
  Transport& idle = drained_transport();  // A GPU's collective may meet on the host first.
  if (!gpu_) gpu_ = std::make_unique<GpuSide>(open(idle), *this);
  return gpu_->side;
}

}  // namespace zerort
