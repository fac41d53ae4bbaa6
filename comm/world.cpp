// A World's own calls. Joining a job is in bootstrap.cpp.
#include <cmath>
#include <utility>

#include "base/fail.hpp"
#include "comm/world_state.hpp"

namespace zerort {
namespace {

/// A collective whose arguments have been checked, ready for any stream.
using Collective = std::function<void(Communicator&, Stream)>;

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

void check_view(Transport& transport, std::string_view call, const ConstView& view) {
  if (view.device() != DeviceKind::cpu) {
    refuse(transport, "{} was given memory on {}, but this build has only the CPU", call,
           name_of(view.device()));
  }
  if (view.address() == nullptr && view.elements() > 0) {
    refuse(transport, "{} was given a null address", call);
  }
}

void check_parts(Transport& transport, std::string_view call, const ConstView& part,
                 const ConstView& whole) {
  check_view(transport, call, part);
  check_view(transport, call, whole);
  if (part.type() != whole.type() || part.elements() * transport.size() != whole.elements()) {
    refuse(transport, "{} on {} ranks has parts of {} {}, so the whole cannot be {} {}", call,
           transport.size(), part.elements(), name_of(part.type()), whole.elements(),
           name_of(whole.type()));
  }
}

Collective prepare_all_reduce(Transport& transport, const View& values) {
  check_view(transport, "all_reduce()", values);
  return [values](Communicator& communicator, Stream stream) {
    communicator.all_reduce(tag_for("an all-reduce", values), values.address(), values.type(),
                            values.elements(), stream);
  };
}

Collective prepare_reduce_scatter(Transport& transport, const ConstView& values, const View& mine) {
  check_parts(transport, "reduce_scatter()", mine, values);
  return [values, mine, ranks = transport.size()](Communicator& communicator, Stream stream) {
    std::vector<ReducePiece> pieces;
    for (int owner = 0; owner < ranks; ++owner) {
      const void* source = advance(values.address(), values.type(), owner * mine.elements());
      pieces.push_back(
          {owner, mine.type(), mine.elements(), source, {mine.address(), mine.type()}});
    }
    communicator.reduce_scatter(tag_for("a reduce-scatter", values), std::move(pieces), stream);
  };
}

Collective prepare_all_gather(Transport& transport, const ConstView& mine, const View& all) {
  check_parts(transport, "all_gather()", mine, all);
  return [mine, all, ranks = transport.size()](Communicator& communicator, Stream stream) {
    std::vector<GatherPiece> pieces;
    for (int owner = 0; owner < ranks; ++owner) {
      void* destination = advance(all.address(), all.type(), owner * mine.elements());
      pieces.push_back(
          {owner, all.type(), mine.elements(), destination, mine.address(), all.type()});
    }
    communicator.all_gather(tag_for("an all-gather", all), std::move(pieces), stream);
  };
}

Collective prepare_broadcast(Transport& transport, const View& values, int root) {
  check_view(transport, "broadcast()", values);
  if (root < 0 || root >= transport.size()) {
    refuse(transport, "broadcast() from rank {}; the ranks are 0 to {}", root,
           transport.size() - 1);
  }
  return [values, root](Communicator& communicator, Stream stream) {
    const GatherPiece piece{
        root, values.type(), values.elements(), values.address(), values.address(), values.type()};
    communicator.all_gather(tag_for(fmt::format("rank {}'s broadcast", root), values), {piece},
                            stream);
  };
}

}  // namespace

WorldState::~WorldState() {
  communicator.cancel();
  host.shut_down();
}

World WorldState::wrap(std::shared_ptr<Transport> transport) {
  return World(std::make_shared<WorldState>(std::move(transport)));
}

Transport& WorldState::idle_transport() {
  if (background_) host.synchronize(*background_);
  return *transport;
}

Stream WorldState::background_stream() {
  if (!background_) background_ = host.create_stream("world");
  return *background_;
}

struct Request::State {
  State(std::shared_ptr<WorldState> on, const Collective& collective, Stream caller)
      : world(std::move(on)) {
    const Stream background = world->background_stream();
    world->host.order(caller, background);
    collective(world->communicator, background);
    done = world->host.record(background);
  }

  ~State() {
    if (!done) return;
    // The caller's buffers are about to go, so the collective must be over, one way or the other.
    if (!world->host.happened(done)) world->communicator.cancel();
    try {
      world->host.wait({}, done);
    } catch (const std::exception& error) {
      world->transport->report_error(error.what());
    }
  }

  std::shared_ptr<WorldState> world;
  Event done;
};

Request::Request(std::unique_ptr<State> state) : state_(std::move(state)) {}
Request::Request(Request&&) noexcept = default;
Request& Request::operator=(Request&&) noexcept = default;
Request::~Request() = default;

void Request::wait(Stream stream) {
  if (!state_) return;
  state_->world->host.wait(stream, state_->done);
  state_->done = nullptr;
}

World::World(std::shared_ptr<WorldState> state) : state_(std::move(state)) {}

int World::rank() const { return state_->transport->rank(); }
int World::size() const { return state_->transport->size(); }
int World::local_rank() const { return state_->transport->local_rank(); }
int World::threads() const { return state_->transport->threads(); }
std::int64_t World::network_bytes() const { return state_->transport->network_bytes(); }

void World::set_timeout(std::chrono::duration<double> timeout) {
  if (std::isnan(timeout.count()) || timeout.count() <= 0) {
    fail("the timeout is {} s; it must be more than 0", timeout.count());
  }
  state_->idle_transport().set_timeout(timeout);
}

void World::report_error(std::string_view cause) const noexcept {
  state_->transport->report_error(cause);
}

World World::split(int color, int key) const {
  return WorldState::wrap(state_->idle_transport().split(color, key));
}

void World::barrier() const { state_->idle_transport().barrier("a barrier"); }

void World::all_reduce(const View& values, Stream stream) const {
  prepare_all_reduce(*state_->transport, values)(state_->communicator, stream);
}

void World::reduce_scatter(const ConstView& values, const View& mine, Stream stream) const {
  prepare_reduce_scatter(*state_->transport, values, mine)(state_->communicator, stream);
}

void World::all_gather(const ConstView& mine, const View& all, Stream stream) const {
  prepare_all_gather(*state_->transport, mine, all)(state_->communicator, stream);
}

void World::broadcast(const View& values, int root, Stream stream) const {
  prepare_broadcast(*state_->transport, values, root)(state_->communicator, stream);
}

Request World::all_reduce_async(const View& values, Stream stream) const {
  return Request(std::make_unique<Request::State>(
      state_, prepare_all_reduce(*state_->transport, values), stream));
}

Request World::reduce_scatter_async(const ConstView& values, const View& mine,
                                    Stream stream) const {
  return Request(std::make_unique<Request::State>(
      state_, prepare_reduce_scatter(*state_->transport, values, mine), stream));
}

Request World::all_gather_async(const ConstView& mine, const View& all, Stream stream) const {
  return Request(std::make_unique<Request::State>(
      state_, prepare_all_gather(*state_->transport, mine, all), stream));
}

Request World::broadcast_async(const View& values, int root, Stream stream) const {
  return Request(std::make_unique<Request::State>(
      state_, prepare_broadcast(*state_->transport, values, root), stream));
}

}  // namespace zerort
