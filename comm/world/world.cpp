// A World's own calls. Joining a job is in bootstrap.cpp.
#include <algorithm>
#include <cmath>
#include <utility>

#include "base/fail.hpp"
#include "comm/world/world_state.hpp"

namespace zerort {
namespace {

/// One of a world's collectives, with the arguments to check.
struct Collective {
  std::string_view call;
  ConstView whole;
  std::function<void(Communicator&, int ranks, Stream)> issue;
  std::optional<ConstView> part;  ///< This rank's equal part of the whole.
  int root = 0;
};

Tag tag_for(std::string_view operation, const ConstView& values) {
  return fmt::format("{} of {} {}", operation, values.elements(), name_of(values.type()));
}

/// A rank with bad arguments does not take part, so its peers need to hear why.
template <class... Args>
[[noreturn]] void refuse(Transport& transport, fmt::format_string<Args...> format, Args&&... args) {
  const std::string cause = fmt::format(format, std::forward<Args>(args)...);
  transport.report_error(cause);
  throw InputError(cause);
}

/// Returns the side of the world that has the collective's memory.
WorldState::Side& check(WorldState& world, const Collective& collective, Stream stream) {
  Transport& transport = *world.transport;
  const auto& [call, whole, issue, part, root] = collective;
  if (root < 0 || root >= transport.size()) {
    refuse(transport, "{} from rank {}; the ranks are 0 to {}", call, root, transport.size() - 1);
  }
  if (part && part->device() != whole.device()) {
    refuse(transport, "{} has its parts on {} and the whole on {}; they must be on one device",
           call, name_of(part->device()), name_of(whole.device()));
  }
  if (part &&
      (part->type() != whole.type() || part->elements() * transport.size() != whole.elements())) {
    refuse(transport, "{} on {} ranks has parts of {} {}, so the whole cannot be {} {}", call,
           transport.size(), part->elements(), name_of(part->type()), whole.elements(),
           name_of(whole.type()));
  }
  for (const ConstView& view : {part.value_or(whole), whole}) {
    if (view.address() == nullptr && view.elements() > 0)
      refuse(transport, "{} was given a null address", call);
    const Device& device = world.side(view.device()).device;
    try {
      device.check_stream(stream);
      if (view.elements() > 0) device.check_address(view.address());
    } catch (const InputError& error) {
      refuse(transport, "{} cannot take this view on {}: {}", call, name_of(view.device()),
             error.what());
    }
  }
  return world.side(whole.device());
}

Collective all_reduce_of(const View& values) {
  return {"all_reduce()", values, [&](Communicator& peers, int /*ranks*/, Stream stream) {
            peers.all_reduce(tag_for("an all-reduce", values), values.address(), values.type(),
                             values.elements(), stream);
          }};
}

Collective reduce_scatter_of(const ConstView& values, const View& mine) {
  const auto issue = [&](Communicator& peers, int ranks, Stream stream) {
    std::vector<ReducePiece> pieces;
    for (int owner = 0; owner < ranks; ++owner) {
      const void* source = advance(values.address(), values.type(), owner * mine.elements());
      pieces.push_back(
          {owner, mine.type(), mine.elements(), source, {mine.address(), mine.type()}});
    }
    peers.reduce_scatter(tag_for("a reduce-scatter", values), std::move(pieces), stream);
  };
  return {"reduce_scatter()", values, issue, mine};
}

Collective all_gather_of(const ConstView& mine, const View& all) {
  const auto issue = [&](Communicator& peers, int ranks, Stream stream) {
    std::vector<GatherPiece> pieces;
    for (int owner = 0; owner < ranks; ++owner) {
      void* to = advance(all.address(), all.type(), owner * mine.elements());
      pieces.push_back({owner, all.type(), mine.elements(), to, mine.address(), all.type()});
    }
    const Shards whole{all.address(), bytes_of(all.type(), mine.elements())};
    peers.gather_shards(tag_for("an all-gather", all), std::move(pieces), {&whole, 1}, stream);
  };
  return {"all_gather()", all, issue, mine};
}

Collective broadcast_of(const View& values, int root) {
  const auto issue = [&, root](Communicator& peers, int /*ranks*/, Stream stream) {
    void* data = values.address();
    peers.all_gather(tag_for(fmt::format("rank {}'s broadcast", root), values),
                     {{root, values.type(), values.elements(), data, data, values.type()}}, stream);
  };
  return {"broadcast()", values, issue, std::nullopt, root};
}

void run_collective(const World& on, const Collective& collective, Stream stream) {
  WorldState& world = WorldState::of(on);
  world.in_turn(collective.call, [&] {
    collective.issue(check(world, collective, stream).communicator, on.size(), stream);
  });
}

}  // namespace

struct Request::State {
  static Request start(const World& on, const Collective& collective, Stream caller) {
    WorldState& world = WorldState::of(on);
    std::unique_ptr<State> state;
    world.in_turn(collective.call,
                  [&] { state = std::make_unique<State>(world, collective, caller); });
    return Request(std::move(state));
  }

  State(WorldState& on, const Collective& collective, Stream caller)
      : world(on.shared_from_this()), side(check(on, collective, caller)) {
    const Stream background = side.background_stream();
    side.device.order(caller, background);
    collective.issue(side.communicator, on.transport->size(), background);
    done = side.device.record(background);
  }

  ~State() {
    if (!done || world->origin.forked()) return;
    // The caller's buffers are about to go, so the collective must be over, one way or the other.
    try {
      if (!side.device.is_host()) {
        side.device.synchronize(side.background_stream());  // The watchdog bounds this.
        return;
      }
      if (!side.device.happened(done)) side.communicator.cancel();
      side.device.wait({}, done);
    } catch (const std::exception& error) {
      world->transport->report_error(error.what());
    }
  }

  std::shared_ptr<WorldState> world;
  WorldState::Side& side;
  Event done;
};

Request::Request(std::unique_ptr<State> state) : state_(std::move(state)) {}
Request::Request(Request&&) noexcept = default;
Request& Request::operator=(Request&&) noexcept = default;
Request::~Request() = default;

void Request::wait(Stream stream) {
  if (!state_) return;
  state_->world->origin.check("wait()");
  state_->side.device.check_stream(stream);
  state_->world->unless_contended([&] {
    state_->side.device.wait(stream, state_->done);
    state_->done = nullptr;
  });
}

World::World(std::shared_ptr<WorldState> state) : state_(std::move(state)) {}

int World::rank() const { return WorldState::of(*this).transport->rank(); }
int World::size() const { return WorldState::of(*this).transport->size(); }
int World::local_rank() const { return WorldState::of(*this).transport->local_rank(); }
int World::threads() const { return WorldState::of(*this).transport->threads(); }
std::int64_t World::network_bytes() const {
  return WorldState::of(*this).transport->network_bytes();
}

void World::set_timeout(std::chrono::duration<double> timeout) {
  if (std::isnan(timeout.count()) || timeout.count() <= 0) {
    fail("the timeout is {} s; it must be more than 0", timeout.count());
  }
  WorldState& world = WorldState::of(*this);
  world.in_turn("set_timeout()", [&] { world.drained_transport().set_timeout(timeout); });
}

void World::report_error(std::string_view cause) const noexcept {
  if (state_) state_->transport->report_error(cause);
}

std::shared_ptr<void> World::allocate(std::size_t bytes) const {
  // The limit keeps the rounding to pages from overflowing.
  constexpr std::size_t kMoreThanAnyHost = std::size_t{1} << 60;
  try {
    const auto asked = static_cast<std::int64_t>(std::min(bytes, kMoreThanAnyHost));
    return WorldState::of(*this).transport->allocate_peer_visible(asked).memory;
  } catch (const MemoryError& error) {
    fail<MemoryError>("cannot allocate {} bytes of shared memory: {}", bytes, error.what());
  }
}

World World::split(int color, int key) const {
  return WorldState::wrap(WorldState::of(*this).split(color, key));
}

void World::barrier() const {
  WorldState& world = WorldState::of(*this);
  world.in_turn("a barrier", [&] { world.drained_transport().barrier("a barrier"); });
}

void World::all_reduce(const View& values, Stream stream) const {
  run_collective(*this, all_reduce_of(values), stream);
}
void World::reduce_scatter(const ConstView& values, const View& mine, Stream stream) const {
  run_collective(*this, reduce_scatter_of(values, mine), stream);
}
void World::all_gather(const ConstView& mine, const View& all, Stream stream) const {
  run_collective(*this, all_gather_of(mine, all), stream);
}
void World::broadcast(const View& values, int root, Stream stream) const {
  run_collective(*this, broadcast_of(values, root), stream);
}

Request World::all_reduce_async(const View& values, Stream stream) const {
  return Request::State::start(*this, all_reduce_of(values), stream);
}
Request World::reduce_scatter_async(const ConstView& values, const View& mine,
                                    Stream stream) const {
  return Request::State::start(*this, reduce_scatter_of(values, mine), stream);
}
Request World::all_gather_async(const ConstView& mine, const View& all, Stream stream) const {
  return Request::State::start(*this, all_gather_of(mine, all), stream);
}
Request World::broadcast_async(const View& values, int root, Stream stream) const {
  return Request::State::start(*this, broadcast_of(values, root), stream);
}

}  // namespace zerort
