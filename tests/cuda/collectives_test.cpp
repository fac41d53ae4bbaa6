// The GPU's collectives, by both routes, against the CPU's.
#include <thread>

#include "comm/cuda/gpu_communicator.hpp"
#include "tests/cuda/mirror.hpp"

namespace zerort::test {
namespace {

/// Random collectives, the same on every rank but for the data and for what each leaves out.
class Script {
 public:
  Script(unsigned seed, int rank, int ranks)
      : image(seed * 100 + rank),
        shared_(seed),
        own_(seed * 100 + rank),
        rank_(rank),
        ranks_(ranks) {
    for (int i = 0; i < 2; ++i) {
      add_reduce();
      add_gather();
      add_gather_of_shards();
    }
    for (int type = 0; type < 7; ++type) add_all_reduce(static_cast<DType>(type), count());
    add_all_reduce(DType::f32, (1 << 18) / std::max(ranks - 1, 1) + 1);  // Two shots.
  }

  Bytes run(const Backend& backend, const World& world) const {
    const auto communicator = backend.connect(WorldState::of(world).transport, nullptr);
    communicator->open_inboxes(std::bind_front(&Device::allocate, backend.device.get()));
    return image.after(*backend.device, [&](std::byte* base) {
      for (const auto& step : steps_) step(*communicator, base);
    });
  }

  Image image;

 private:
  std::int64_t count() { return awkward_count(shared_) * (shared_() % 8 == 0 ? 5 : 1); }
  int owner() { return static_cast<int>(shared_() % ranks_); }
  DType float_type() { return static_cast<DType>(shared_() % 3); }

  template <class Piece>
  using Makers = std::vector<std::function<Piece(std::byte*)>>;
  template <class Piece>
  static std::vector<Piece> pieces_at(const Makers<Piece>& makers, std::byte* base) {
    std::vector<Piece> pieces(makers.size());
    std::ranges::transform(makers, pieces.begin(), [&](const auto& maker) { return maker(base); });
    return pieces;
  }

  void add_reduce() {
    Makers<ReducePiece> makers;
    for (int i = 0; i < 30; ++i) {
      const ReducePiece shape{owner(), float_type(), count()};
      const bool missing = own_() % 5 == 0;
      const bool replace = shared_() % 2 == 0;
      const std::int64_t source = image.add(shape.type, shape.count);
      const std::int64_t sum = image.add(DType::f32, shape.count);
      const std::int64_t squares = image.add(DType::f64, blocks_in(shape.count));
      makers.emplace_back([=](std::byte* base) {
        return ReducePiece{
            shape.owner, shape.type, shape.count, missing ? nullptr : base + source,
            Sum{base + sum, DType::f32, replace, reinterpret_cast<double*>(base + squares)}};
      });
    }
    steps_.emplace_back([makers](Communicator& communicator, std::byte* base) {
      communicator.reduce_scatter("a reduction", pieces_at(makers, base), {});
    });
  }

  void add_gather() {
    Makers<GatherPiece> makers;
    for (int i = 0; i < 30; ++i) {
      const GatherPiece shape{owner(), float_type(), count()};
      const bool in_place = shared_() % 2 == 0;
      const int receiver = shared_() % 3 == 0 ? owner() : kEveryone;
      const bool wanted = receiver == kEveryone || receiver == rank_;
      const DType from_type = in_place || receiver != kEveryone ? shape.type : DType::f32;
      const std::int64_t to = image.add(shape.type, shape.count);
      const std::int64_t from = in_place ? to : image.add(from_type, shape.count);
      makers.emplace_back([=](std::byte* base) {
        return GatherPiece{shape.owner, shape.type, shape.count, wanted ? base + to : nullptr,
                           base + from, from_type,  receiver};
      });
    }
    steps_.emplace_back([makers](Communicator& communicator, std::byte* base) {
      communicator.all_gather("a gather", pieces_at(makers, base), {});
    });
  }

  void add_gather_of_shards() {
    const DType type = float_type();
    const std::int64_t shard = count();
    const std::int64_t whole = image.add(type, ranks_ * shard);
    const std::int64_t own = image.add(DType::f32, shard);
    steps_.emplace_back([=, ranks = ranks_](Communicator& communicator, std::byte* base) {
      std::vector<GatherPiece> pieces(ranks);
      for (int rank = 0; rank < ranks; ++rank) {
        pieces[rank] = {rank,       type,      shard, advance(base + whole, type, rank * shard),
                        base + own, DType::f32};
      }
      communicator.gather_shards("a gather of shards", pieces,
                                 {{{base + whole, bytes_of(type, shard)}}}, {});
    });
  }

  void add_all_reduce(DType type, std::int64_t elements) {
    steps_.emplace_back([=, at = image.add(type, elements)](Communicator& on, std::byte* base) {
      on.all_reduce("an all-reduce", base + at, type, elements, {});
    });
  }

  std::mt19937 shared_;
  std::mt19937 own_;
  int rank_;
  int ranks_;
  std::vector<std::function<void(Communicator&, std::byte*)>> steps_;
};

void check_collectives(const MakeBackend& make, int ranks, unsigned seed) {
  std::vector<std::int64_t> differences(ranks);
  World::run_threads(ranks, [&](World& world) {
    const Script script(seed, world.rank(), ranks);
    const Bytes expected = script.run(open_backend(make_backend, DeviceKind::cpu, world), world);
    const Bytes found = script.run(open_backend(make, DeviceKind::cuda, world), world);
    differences[world.rank()] = first_difference(found, expected);
  });
  CHECK(differences == std::vector<std::int64_t>(ranks, -1));
}

/// A world whose GPU is the simulated one, and some of that GPU's memory.
struct GpuWorld {
  GpuWorld(World& joined, const SimulatedOptions& options, std::vector<float> values)
      : world(joined),
        device(open(joined, options)),
        memory(device.allocate(4 * std::ssize(values))) {
    device.copy(memory.data(), values.data(), 4 * std::ssize(values), {});
    device.synchronize({});
  }

  static Device& open(World& joined, const SimulatedOptions& options) {
    WorldState::of(joined).open = [=](Transport&) { return open_simulated_gpu(options); };
    return WorldState::of(joined).side(DeviceKind::cuda).device;
  }
  View view(std::int64_t first, std::int64_t count) const {
    return {memory.data() + 4 * first, DType::f32, {count}, DeviceKind::cuda};
  }
  std::vector<float> read(std::int64_t count, Stream stream = {}) const {
    std::vector<float> values(count);
    device.copy(values.data(), memory.data(), 4 * count, stream);
    device.synchronize(stream);
    return values;
  }

  World& world;
  Device& device;
  Buffer memory;
};

}  // namespace

TEST_CASE("both routes give the CPU's bits on any number of ranks") {
  const bool peer_memory = GENERATE(true, false);
  const int ranks = GENERATE(1, 2, 3, 8, 11);
  CAPTURE(peer_memory, ranks);
  const auto seed = static_cast<unsigned>(ranks);
  check_collectives(
      simulated_backend({.seed = seed, .peer_memory = peer_memory, .inbox_bytes = 32 << 10}), ranks,
      seed);
}

TEST_CASE("on two GPUs NCCL's route gives the CPU's bits", "[gpu][ranks]") {
  NEED_GPU();
  const std::string refusal = error_of<InputError>([] {
    World::run_threads(2, [](World& world) { open_gpu(*WorldState::of(world).transport); });
  });
  if (refusal != "(no error)") {
    CHECK_HAS(refusal, "have the same GPU");
    SKIP_TEST(refusal);
  }
  check_collectives(make_backend, 2, 1);
}

TEST_CASE("a world's collectives on a GPU run in the order of its streams") {
  const unsigned seed = GENERATE(range(0U, 8U));
  std::vector<std::vector<float>> results(2);
  World::run_threads(2, [&](World& world) {
    const auto rank = static_cast<float>(world.rank());
    const GpuWorld gpu(world, {.seed = seed, .peer_memory = seed % 2 == 0},
                       {1 + rank, 10 * rank, 0, 0, 0});
    const Stream stream = gpu.device.create_stream("own");
    world.all_reduce(gpu.view(0, 2), stream);
    world.reduce_scatter_async(gpu.view(0, 2), gpu.view(2, 1), stream).wait(stream);
    world.all_gather(gpu.view(2, 1), gpu.view(3, 2), stream);
    world.broadcast_async(gpu.view(2, 1), 1, stream).wait(stream);
    results[world.rank()] = gpu.read(5, stream);
  });
  CHECK(results == std::vector<std::vector<float>>(2, {3, 10, 20, 6, 20}));
}

TEST_CASE("a communicator says which route it takes") {
  const bool peer_memory = GENERATE(true, false);
  std::atomic<int> with_peer_memory = 0;
  World::run_threads(2, [&](World& world) {
    GpuWorld::open(world, {.peer_memory = peer_memory});
    const Communicator& communicator = WorldState::of(world).side(DeviceKind::cuda).communicator;
    if (dynamic_cast<const GpuCommunicator&>(communicator).has_peer_memory()) ++with_peer_memory;
  });
  CHECK(with_peer_memory == (peer_memory ? 2 : 0));
}

TEST_CASE("a GPU with no room for its inboxes is named on every rank") {
  std::vector<std::string> errors(2);
  World::run_threads(2, [&](World& world) {
    const std::int64_t room = world.rank() == 1 ? 2 << 10 : 1 << 20;
    errors[world.rank()] = error_of<MemoryError>(
        [&] { GpuWorld::open(world, {.peer_memory = false, .memory_bytes = room}); });
  });
  for (const std::string& error : errors) {
    CHECK(error == "rank 1: out of memory for 64.0 KiB of inboxes: GPU 0 has 2.0 KiB free");
  }
}

TEST_CASE("a host address in a GPU's view is refused") {
  World world = World::from_environment();
  const GpuWorld gpu(world, {}, {1});
  float host = 0;
  const View view(&host, DType::f32, {1}, DeviceKind::cuda);
  CHECK_HAS(error_of<InputError>([&] { world.all_reduce(view); }), "in the host's memory");
  CHECK_HAS(error_of<InputError>([&] { world.all_gather(gpu.view(0, 1), std::span(&host, 1)); }),
            "parts on cuda and the whole on cpu");
}

TEST_CASE("different collectives on GPUs fail on both ranks with both names") {
  std::vector<std::string> errors(2);
  World::run_threads(2, [&](World& world) {
    const GpuWorld gpu(world, {}, {1, 2});
    errors[world.rank()] =
        error_of<CommunicationError>([&] { world.all_reduce(gpu.view(0, 1 + world.rank())); });
  });
  for (const std::string& error : errors) {
    CHECK_HAS(error, "an all-reduce of 1 fp32");
    CHECK_HAS(error, "an all-reduce of 2 fp32");
  }
}

TEST_CASE("a GPU that never gets to a collective fails it for its peer") {
  const bool peer_memory = GENERATE(true, false);
  std::atomic<bool> over = false;
  std::string error;
  World::run_threads(2, [&](World& world) {
    const GpuWorld gpu(world, {.peer_memory = peer_memory}, {1});
    world.barrier();
    world.set_timeout(std::chrono::milliseconds(world.rank() == 0 ? 500 : 60'000));
    if (world.rank() == 1) {
      static_cast<SimulatedGpu&>(gpu.device).launch({}, nullptr, [&] { return over.load(); });
    }
    const std::string mine = error_of<CommunicationError>([&] {
      world.all_reduce(gpu.view(0, 1));
      gpu.read(1);
    });
    if (world.rank() == 0) error = mine;
    over = true;
    gpu.device.shut_down();
  });
  CHECK_HAS(error, "within 0.5 s (zerort.timeout_seconds)");
  CHECK_HAS(error, "an all-reduce of 1 fp32");
}

TEST_CASE("asking for a GPU where there is none says why on every rank", "[no-gpu]") {
  if (why_no_gpu().empty()) SKIP_TEST("this host has a GPU");
  std::vector<std::string> errors(2);
  World::run_threads(2, [&](World& world) {
    float value = 1;
    errors[world.rank()] = error_of<InputError>(
        [&] { world.all_reduce(View(&value, DType::f32, {1}, DeviceKind::cuda)); });
    world.all_reduce(std::span(&value, 1));
    if (value != 2) errors[world.rank()] = "the world no longer works";
  });
  for (const std::string& error : errors) CHECK_HAS(error, "the device is cuda, but ");
}

}  // namespace zerort::test
