// The engine's use of streams, and offload.
#include "tests/cuda/training.hpp"

#include <ranges>

#include "runtime/runtime.hpp"
#include "tests/cuda/mirror.hpp"
#include "tests/support/memory_report.hpp"
#include "tests/support/scratch.hpp"

namespace zerort::test {
namespace {

const std::pair<std::string, std::string> kOffloadOptimizer{
    "zero_optimization.offload_optimizer.device", "cpu"};
const std::pair<std::string, std::string> kOffloadParam{"zero_optimization.offload_param.device",
                                                        "cpu"};
constexpr const char* kFiles = R"({"device": "nvme", "nvme_path": ")" ZERORT_BIN_DIR R"("})";

Trained on_cpu(const Training& training) {
  return train_on(DeviceKind::cpu, make_backend, training);
}

Trained simulated(const Training& training, const SimulatedOptions& options = {}) {
  return train_on(DeviceKind::cuda, simulated_backend(options), training);
}

std::vector<Training> every_placement(int ranks) {
  return {{ranks, 0},
          {ranks, 1},
          {ranks, 2},
          {ranks, 3},
          {ranks, 3, {{"zero_optimization.overlap_comm", "false"}}},
          {ranks, 1, {kOffloadOptimizer}},
          {ranks, 2, {kOffloadOptimizer}},
          {ranks, 3, {kOffloadOptimizer}},
          {ranks, 3, {kOffloadParam}},
          {ranks, 3, {kOffloadOptimizer, kOffloadParam}},
          {ranks, 3, {{"zero_optimization.offload_param", kFiles}}},
          {ranks,
           3,
           {{"zero_optimization.offload_optimizer", kFiles},
            {"zero_optimization.offload_param", kFiles}}}};
}

}  // namespace

TEST_CASE("training gives the CPU's bits in whatever order the streams run") {
  const int ranks = GENERATE(1, 2, 4);
  unsigned runs = 0;
  for (const Training& training : every_placement(ranks)) {
    const Trained expected = on_cpu(training);
    for (const bool peer_memory : {true, false}) {
      CAPTURE(ranks, training.stage, training.keys.size(), peer_memory);
      CHECK(simulated(training, {.seed = ++runs, .peer_memory = peer_memory}).same_bits(expected));
    }
  }
}

TEST_CASE("hosts of several GPUs give the bits of the same hosts on the CPU") {
  using Hosts = std::vector<int>;
  // Equal hosts, unequal ones, one with a single rank, and ranks that are dealt out in turn.
  const auto [hosts, stage, key, value] = GENERATE(table<Hosts, int, std::string, std::string>(
      {{{0, 0, 1, 1}, 0, "communication_data_type", "bf16"},
       {{0, 0, 1, 1}, 0, "optimizer", R"({"type": "Muon"})"},
       {{0, 1, 0, 1, 0, 1}, 1, "zerort.reduction.algorithm", "hierarchical"},
       {{0, 0, 0, 1, 1}, 2, "zerort.reduction.algorithm", "hierarchical"},
       {{0, 0, 1, 1, 2, 2}, 3, "zerort.reduction.algorithm", "hierarchical"},
       {{0, 0, 1}, 3, "zerort.check_collectives", "true"},
       {{0, 0, 1, 1}, 3, "optimizer", R"({"type": "Muon"})"},
       {{0, 0, 1, 1}, 3, "zerort.reduction.algorithm", "ordered"}}));
  const auto ranks = static_cast<int>(hosts.size());
  const Training training{
      ranks, stage, {{key, value}, {"train_batch_size", std::to_string(2 * ranks)}}, {}, 2, hosts};
  const Trained expected = on_cpu(training);
  for (const bool peer_memory : {true, false}) {
    CAPTURE(hosts, stage, key, value, peer_memory);
    CHECK(
        simulated(training, {.seed = 1U + stage, .peer_memory = peer_memory}).same_bits(expected));
  }
}

TEST_CASE("a bucket is summed on its host while the last one crosses the network") {
  // At stage 2 no gather is under way in the backward pass, so only a reduction can be.
  const Training training{4, 2, {}, {}, 1, {0, 0, 1, 1}};
  unsigned seed = 0;
  while (seed < 40 && simulated(training, {.seed = seed}).overlaps == 0) ++seed;
  CHECK(seed < 40);
}

TEST_CASE("the stand-in for NCCL refuses calls that have no one order") {
  const auto ignores = [](std::string_view a, std::string_view b) {
    return a == "gather" && b == "reduce";
  };
  std::string error;
  for (unsigned seed = 0; seed < 40 && error.find("no one order") == std::string::npos; ++seed) {
    error = error_of(
        [&] { simulated({2, 3}, {.seed = seed, .peer_memory = false, .ignores_wait = ignores}); });
  }
  CHECK_HAS(error, "NCCL's calls have no one order");
}

TEST_CASE("on a GPU training gives the CPU's bits", "[gpu]") {
  NEED_GPU();
  for (const Training& training : every_placement(1)) {
    CAPTURE(training.stage, training.keys.size());
    CHECK(train_on(DeviceKind::cuda, make_backend, training).same_bits(on_cpu(training)));
  }
}

TEST_CASE("on a GPU Muon gives the CPU's values", "[gpu][cublas]") {
  NEED_GPU();
  // One step only: the next would start from BF16 weights, which a rounding error can flip.
  const Training muon{1, 3, {{"optimizer", R"({"type": "Muon"})"}}, {}, 1};
  Trained trained;
  const std::string error =
      error_of([&] { trained = train_on(DeviceKind::cuda, make_backend, muon); });
  if (error.find("needs cuBLAS") != std::string::npos) SKIP_TEST(error);
  REQUIRE(error == "(no error)");
  // cuBLAS rounds in its own order.
  CHECK_THAT(trained.masters, Catch::Matchers::Approx(on_cpu(muon).masters).margin(1e-4));
}

TEST_CASE("every optimizer and reduction gives the same bits with offload as without") {
  const auto [key, value] =
      GENERATE(table<std::string, std::string>({{"optimizer", R"({"type": "Lamb"})"},
                                                {"optimizer", R"({"type": "Muon"})"},
                                                {"optimizer", R"({"type": "Lion"})"},
                                                {"optimizer", R"({"type": "Adagrad"})"},
                                                {"zerort.reduction.algorithm", "native"}}));
  CAPTURE(key, value);
  const Training plain{2, 3, {{key, value}}};
  const Trained expected = simulated(plain);
  CHECK(simulated({2, 3, {{key, value}, kOffloadOptimizer, kOffloadParam}}).same_bits(expected));
  CHECK(expected.norms.back() == Approx(on_cpu(plain).norms.back()).epsilon(0.01));
}

TEST_CASE("taking away the waits between two streams changes the bits") {
  const auto [waiting, awaited] =
      GENERATE(table<std::string, std::string>({{"reduce", "caller"},
                                                {"caller", "reduce"},
                                                {"caller", "gather"},
                                                {"gather", "caller"},
                                                {"reduce", "offload"}}));
  const auto ignores = [one = waiting, other = awaited](std::string_view a, std::string_view b) {
    return a == one && b == other;
  };
  const Training training{1, 3, {kOffloadOptimizer}};
  const Trained expected = on_cpu(training);
  unsigned seed = 0;
  while (seed < 40 &&
         simulated(training, {.seed = seed, .ignores_wait = ignores}).same_bits(expected)) {
    ++seed;
  }
  CAPTURE(waiting, awaited);
  CHECK(seed < 40);
}

TEST_CASE("taking away a single wait changes the bits") {
  const Training training{1, 3};
  const Trained expected = on_cpu(training);
  bool noticed = false;
  for (unsigned seed = 0; seed < 40 && !noticed; ++seed) {
    // The first scope waits for the resident weights, and then not for its gather.
    int waits = 0;
    const auto ignores = [&](std::string_view a, std::string_view b) {
      return a == "caller" && b == "gather" && ++waits == 2;
    };
    noticed = !simulated(training, {.seed = seed, .ignores_wait = ignores}).same_bits(expected);
  }
  CHECK(noticed);
}

TEST_CASE("a steady step allocates nothing and reads back once") {
  const Trained trained = simulated({2, GENERATE(0, 1, 2, 3)});
  CHECK(trained.allocations == 0);
  CHECK(trained.read_backs == 1);
}

TEST_CASE("Lamb and Muon read back once more") {
  const std::string optimizer = GENERATE(R"({"type": "Lamb"})", R"({"type": "Muon"})");
  const Trained trained = simulated({2, 3, {{"optimizer", optimizer}}});
  CHECK(trained.allocations == 0);
  CHECK(trained.read_backs == 2);
}

TEST_CASE("the caller's allocator must give the GPU's memory") {
  const bool on_host = GENERATE(true, false);
  const Config config = Config::parse(R"({"train_batch_size": 2, "optimizer": {"type": "AdamW"},
    "zerort": {"device": "cuda"}})");
  std::vector<std::string> errors(2);
  World::run_threads(2, [&](World& world) {
    SimulatedGpu gpu({});
    const auto allocate = [&](std::size_t size) {
      const auto bytes = static_cast<std::int64_t>(size);
      return (on_host && world.rank() == 1 ? gpu.allocate_host(bytes) : gpu.allocate(bytes)).memory;
    };
    Model model;
    model.add_unit("unit").add("w", {1000});
    errors[world.rank()] = error_of<InputError>([&] {
      Runtime::start(world, config, model,
                     {.log = [](LogLevel, std::string_view) {}, .allocate = allocate},
                     simulated_backend());
    });
  });
  const std::string refusal =
      "rank 1: EngineOptions::allocate returned memory that cannot be used: its address is in the "
      "host's memory; it must be on GPU 0";
  CHECK(errors == std::vector<std::string>(2, on_host ? refusal : "(no error)"));
}

TEST_CASE("offload moves the state off the GPU") {
  const Trained plain = simulated({2, 3});
  const Trained optimizer = simulated({2, 3, {kOffloadOptimizer}});
  const Trained both = simulated({2, 3, {kOffloadOptimizer, kOffloadParam}});
  for (const std::string label : {"masters", "moments"}) {
    CHECK(bytes_under(plain.memory, label) > 0);
    CHECK(bytes_under(optimizer.memory, label) == 0);
  }
  CHECK(bytes_under(optimizer.memory, "offloaded moments") == bytes_under(plain.memory, "moments"));
  CHECK(bytes_under(optimizer.memory, "offloaded masters") ==
        bytes_under(plain.memory, "moments") / 2);
  const std::int64_t biases = bytes_of(DType::bf16, kBlock) * 2 * 4;  // A block for each rank.
  CHECK(bytes_under(both.memory, "weights") == biases);
  CHECK(bytes_under(both.memory, "offloaded weights") ==
        bytes_under(optimizer.memory, "weights") - biases);
  CHECK(both.allocations == 0);
}

TEST_CASE("gradient sums that a GPU cannot hold go to the host, with the same bits") {
  const Training training{2, GENERATE(1, 3), {kOffloadOptimizer}};
  const Trained roomy = simulated(training);
  std::int64_t on_gpu = 0;
  for (const MemoryUse& use : roomy.memory.allocated)
    on_gpu += use.label.starts_with("offload") ? 0 : use.current_bytes;
  // With the loop's own buffers.
  const Trained tight = train_on(
      DeviceKind::cuda, simulated_backend({.memory_bytes = on_gpu + (32 << 10)}), training);
  CHECK(bytes_under(roomy.memory, "offloaded gradient sums") == 0);
  CHECK(bytes_under(tight.memory, "offloaded gradient sums") > 0);
  CHECK(tight.same_bits(on_cpu({2, training.stage})));
}

TEST_CASE("a checkpoint moves between the CPU and a GPU with or without offload") {
  const Scratch scratch;
  const std::filesystem::path saved = scratch / "checkpoints";
  on_cpu({2, 2, {}, saved, 1});
  simulated({4, 3, {kOffloadOptimizer, kOffloadParam}, saved, 2});
  simulated({1, 3, {}, saved, 3});
  CHECK(simulated({2, 2, {kOffloadOptimizer}, saved, 4}).same_bits(on_cpu({.steps = 4})));
}

TEST_CASE("running out of GPU memory lists what holds it and a setting that does fit") {
  const auto start_and_step = [](std::int64_t mebibytes, const std::string& zero,
                                 const char* host_memory = "1GiB") {
    Model model;
    std::vector<std::pair<Unit, Parameter>> layers;
    for (int i = 0; i < 16; ++i) {
      Unit unit = model.add_unit(std::to_string(i));
      layers.emplace_back(unit, unit.add(std::to_string(i), {1 << 16}));
    }
    const Config config = Config::parse(R"({"train_batch_size": 1, "bf16": {"enabled": true},
      "optimizer": {"type": "AdamW"}, "zerort": {"device": "cuda"}})")
                              .set("zerort.host_memory", host_memory)
                              .set("zero_optimization", zero)
                              .set("zero_optimization.stage3_param_persistence_threshold", "0");
    return error_of<MemoryError>([&] {
      Engine engine = Runtime::start(World::from_environment(), config, model,
                                     {.log = [](LogLevel, std::string_view) {}},
                                     simulated_backend({.memory_bytes = mebibytes << 20}));
      for (const auto& [unit, weight] : layers | std::views::reverse) {
        const Scope scope = engine.backward(unit);
        engine.gradient_ready(engine.gradient(weight));
      }
      engine.step();
    });
  };
  const std::string error = start_and_step(12, R"({"stage": 2})");
  CHECK_HAS(error, "out of memory for 4.0 MiB of moments: GPU 0 has ");
  CHECK_HAS(error, "with zerort.state compact.");
  CHECK_HAS(error, "2.1 MiB of masters");
  CHECK_HAS(start_and_step(8, R"({"stage": 2})"), "stage 3 and offload_optimizer.device cpu.");
  CHECK_HAS(start_and_step(8, R"({"stage": 2})", "20MiB"),
            "offload_optimizer.device cpu and zerort.state compact.");
  CHECK(start_and_step(12, R"({"stage": 3, "offload_optimizer": {"device": "cpu"}})") ==
        "(no error)");
  // The sums take 4 MiB, so here they leave the GPU too.
  CHECK(start_and_step(3, R"({"stage": 3, "offload_optimizer": {"device": "cpu"}})") ==
        "(no error)");
  CHECK_HAS(start_and_step(8, R"({"stage": 2})", "3MiB"), "so it needs smaller units or more GPUs");
}

}  // namespace zerort::test
