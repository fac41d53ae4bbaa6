// Ranks that give their GPUs different collectives, which no meeting has checked beforehand.
#include "comm/world/world_state.hpp"
#include "runtime/runtime.hpp"
#include "tests/support/check.hpp"
#include "tests/support/simulated_gpu.hpp"
#include "tests/support/simulated_hosts.hpp"

namespace zerort::test {
namespace {

/// Two units of one size, which NCCL cannot tell apart, and a larger one.
struct ThreeUnits {
  ThreeUnits() {
    a.add("a.weight", {2000});
    b.add("b.weight", {2000});
    c.add("c.weight", {9000});
  }

  Model model;
  Unit a = model.add_unit("a");
  Unit b = model.add_unit("b");
  Unit c = model.add_unit("c");
};

using Misstep = std::function<void(Engine&, const ThreeUnits&, int rank)>;

/// Each rank's error, on two hosts of two, after a step that goes well.
std::vector<std::string> errors_of(const Misstep& misstep, const char* timeout = "60",
                                   const char* check = "false") {
  const ThreeUnits units;
  const Config config = Config::parse(R"({"zerort": {"device": "cuda"}, "zero_optimization":
      {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 0}})")
                            .set("zerort.check_collectives", check);
  std::vector<std::string> errors(4);
  std::atomic<int> running = 4;
  run_on_hosts({0, 0, 1, 1}, [&](World& world, const MessagesSent&) {
    Engine engine = Runtime::start(world, config, units.model,
                                   {.log = [](LogLevel, std::string_view) {}}, simulated_backend());
    for (const Unit& unit : {units.c, units.a, units.b}) engine.forward(unit).close();
    engine.step();
    Runtime::of(engine).streams.drain();
    world.barrier();
    Runtime::of(engine).connections.everyone().set_timeout(Seconds(std::stod(timeout)));
    errors[world.rank()] =
        error_of<CommunicationError>([&] { misstep(engine, units, world.rank()); });
    // Nobody leaves before the others have their errors, since that would be a cause too.
    for (--running; running > 0;) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
  return errors;
}

/// As a loop does that reads its loss.
void wait_for_gpu(Engine& engine) { Runtime::of(engine).device().synchronize({}); }

}  // namespace

TEST_CASE("the boundary names the first collective in which the ranks differ") {
  const bool same_size = GENERATE(true, false);
  const auto misstep = [&](Engine& engine, const ThreeUnits& units, int rank) {
    const Unit& odd = same_size ? units.b : units.c;
    for (int turn = 0; turn < 20; ++turn) {
      engine.forward(rank == 2 && turn == 13 ? odd : units.a).close();
      engine.forward(rank == 1 && turn > 13 ? units.b : units.c).close();
    }
    engine.step();
  };
  for (const std::string& error : errors_of(misstep)) {
    CHECK_HAS(error, "out of step: rank 0 is in the gather of unit 'a'");
    CHECK_HAS(error, same_size ? "rank 2 is in the gather of unit 'b'"
                               : "rank 2 is in the gather of unit 'c'");
  }
}

TEST_CASE("with check_collectives the call that differs is the one that fails") {
  const auto misstep = [](Engine& engine, const ThreeUnits& units, int rank) {
    engine.forward(rank == 2 ? units.b : units.a).close();
  };
  for (const std::string& error : errors_of(misstep, "60", "true")) {
    CHECK_HAS(error, "rank 2 is in the gather of unit 'b'");
  }
}

TEST_CASE("a wait for the GPU that times out names the first collective that differs") {
  const bool some_at_boundary = GENERATE(false, true);
  const auto misstep = [&](Engine& engine, const ThreeUnits& units, int rank) {
    engine.forward(rank == 3 ? units.c : units.a).close();
    if (some_at_boundary && rank % 2 == 0) engine.step();
    wait_for_gpu(engine);
  };
  for (const std::string& error : errors_of(misstep, "0.3")) {
    CHECK_HAS(error, "rank 0 is in the gather of unit 'a'");
    CHECK_HAS(error, "rank 3 is in the gather of unit 'c'");
  }
}

TEST_CASE("a rank that never comes to a collective is named, and hears of it") {
  const auto misstep = [](Engine& engine, const ThreeUnits& units, int rank) {
    if (rank != 3) engine.forward(units.c).close();
    for (int naps = 0; naps < 2000; ++naps) {
      wait_for_gpu(engine);
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  };
  const std::vector<std::string> errors = errors_of(misstep, "0.3");
  for (const std::string& error : errors)
    CHECK_HAS(error, "did not finish on the GPU within 0.3 s");
  CHECK_HAS(errors[0], "rank 3 has not come to the gather of unit 'c'");
}

TEST_CASE("the boundary also compares what the loop has asked of the engine's worlds") {
  const bool leaves_out = GENERATE(false, true);
  const auto misstep = [&](Engine& engine, const ThreeUnits&, int rank) {
    WorldState& world = WorldState::of(engine.data_group());
    world.open = [](Transport&) { return open_simulated_gpu(); };
    Device& device = world.side(DeviceKind::cuda).device;
    const Buffer memory = device.allocate(8);
    if (rank != 1 || !leaves_out) {
      engine.data_group().broadcast(
          View(memory.data(), DType::u8, {rank == 1 ? 8 : 4}, DeviceKind::cuda), 0);
    }
    engine.step();
  };
  for (const std::string& error : errors_of(misstep)) {
    CHECK_HAS(error, leaves_out ? "rank 1 has not come to rank 0's broadcast"
                                : "rank 1 is in rank 0's broadcast of 8 u");
  }
}

TEST_CASE("collectives of one name and different sizes differ") {
  std::vector<std::string> errors(2);
  World::run_threads(2, [&](World& world) {
    CollectiveLog log;
    log.add("a gather", world.rank());
    errors[world.rank()] =
        error_of<CommunicationError>([&] { log.compare(*WorldState::of(world).transport); });
  });
  for (const std::string& error : errors) CHECK_HAS(error, "came to a gather with different sizes");
}

TEST_CASE("a difference that the logs have forgotten is still an error") {
  std::vector<std::string> errors(2);
  World::run_threads(2, [&](World& world) {
    CollectiveLog log;
    log.add(std::to_string(world.rank()));
    for (int i = 0; i < 20'000; ++i) log.add("the same");
    errors[world.rank()] =
        error_of<CommunicationError>([&] { log.compare(*WorldState::of(world).transport); });
  });
  for (const std::string& error : errors) CHECK_HAS(error, "set zerort.check_collectives");
}

}  // namespace zerort::test
