#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "base/origin.hpp"
#include "comm/communicator.hpp"
#include "device/cpu/cpu_device.hpp"
#include "zerort/world.hpp"

namespace zerort {

struct OpenGpu;

/// What the copies of a World share.
struct WorldState : std::enable_shared_from_this<WorldState> {
  /// The collectives on one device's memory.
  struct Side {
    /// For the asynchronous ones. It is made when the first comes.
    Stream background_stream();

    Device& device;
    Communicator& communicator;
    std::optional<Stream> background;
  };

  /// `log` is as for Connect.
  WorldState(std::shared_ptr<Transport> group, std::shared_ptr<CollectiveLog> log);
  ~WorldState();

  static World wrap(std::shared_ptr<Transport> transport, std::shared_ptr<CollectiveLog> log = {});
  /// Throws InputError for a world that has been moved from.
  static WorldState& of(const World& world);

  /// Runs a call that uses the transport or a side. If another thread is in one too, nobody can
  /// tell which of the two the other ranks have answered. So both fail, and the group with them.
  template <class Call>
  void in_turn(std::string_view name, const Call& call) {
    const Turn turn(*this, name);
    unless_contended(call);
  }
  /// Runs `call`. Two threads' use of the world, before or meanwhile, takes the place of its
  /// result.
  template <class Call>
  void unless_contended(const Call& call) {
    check_uncontended();
    try {
      call();
    } catch (const CommunicationError&) {
      check_uncontended();
      throw;
    }
    check_uncontended();
  }

  /// Collective. It takes its turn by itself.
  std::shared_ptr<Transport> split(int color, int key);
  /// Once every asynchronous collective on the host has ended.
  Transport& drained_transport();
  /// Collective the first time that it is the GPU's.
  Side& side(DeviceKind device);

  Origin origin;
  std::shared_ptr<Transport> transport;
  /// open_gpu(), unless a test has a GPU of its own.
  std::function<OpenGpu(Transport&)> open;

 private:
  struct GpuSide;
  class Turn {
   public:
    Turn(WorldState& world, std::string_view name);
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    WorldState& world_;
  };

  void check_uncontended() const;

  std::shared_ptr<CollectiveLog> log_;
  CpuDevice host_{true};
  std::unique_ptr<Communicator> host_communicator_;
  Side host_side_;
  std::unique_ptr<GpuSide> gpu_;
  std::atomic<int> callers_ = 0;
  std::atomic<bool> contended_ = false;
  std::atomic<bool> peers_told_ = false;
};

}  // namespace zerort
