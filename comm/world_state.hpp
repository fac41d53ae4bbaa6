#pragma once

#include <memory>
#include <optional>

#include "comm/cpu/cpu_communicator.hpp"
#include "comm/transport.hpp"
#include "zerort/world.hpp"

namespace zerort {

/// What the copies of a World share.
struct WorldState {
  explicit WorldState(std::shared_ptr<Transport> group)
      : transport(std::move(group)), communicator(host, transport) {}
  ~WorldState();

  static World wrap(std::shared_ptr<Transport> transport);
  static WorldState& of(const World& world) { return *world.state_; }

  /// The transport, once every asynchronous collective has ended.
  Transport& idle_transport();
  /// Its thread starts with the first asynchronous collective.
  Stream background_stream();

  std::shared_ptr<Transport> transport;
  CpuDevice host{true};
  CpuCommunicator communicator;

 private:
  std::optional<Stream> background_;
};

}  // namespace zerort
