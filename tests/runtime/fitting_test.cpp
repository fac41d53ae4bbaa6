// Jobs that are too large are told so before they fill the memory.
#include "device/cpu/host_memory.hpp"
#include "tests/runtime/rig.hpp"
#include "tests/support/scratch.hpp"

namespace zerort::test {
namespace {

std::vector<Tensor> layers_of(int count, std::int64_t elements,
                              const ParameterOptions& options = {}) {
  std::vector<Tensor> tensors;
  tensors.reserve(count);
  for (int i = 0; i < count; ++i)
    tensors.push_back({std::to_string(i), {elements}, std::to_string(i), options});
  return tensors;
}

/// At 8 bytes each.
std::int64_t too_many_elements() {
  const AvailableMemory available = available_memory();
  return (available.bytes + available.swap_bytes) / 4;
}

}  // namespace

TEST_CASE("a plan beyond zerort.host_memory is refused, with a stage that does fit", "[cpu]") {
  // 1 Mi parameters under Adam on two ranks take 32 MiB at stage 0, 20.1 at stage 1, 16.1 at stage
  // 2, and 9.1 with compact state.
  const auto start = [](int stage, const char* limit) {
    return on_ranks(2, [&](World& world) {
      return error_of<MemoryError>([&] {
        const Rig rig(world, config_for(stage, 2, {kAdam, {"zerort.host_memory", limit}}),
                      layers_of(16, 1 << 16));
      });
    });
  };
  for (const std::string& error : start(0, "20MiB")) {
    CHECK_HAS(error,
              "2 rank(s) do not fit in the 20.0 MiB of zerort.host_memory: this config needs 32.");
    CHECK_HAS(error, "with zero_optimization's stage 2");
  }
  CHECK(start(2, "20MiB")[1] == "(no error)");
  CHECK_HAS(start(3, "10 MB")[1], "with zerort.state compact");
  CHECK_HAS(error_of([] {
              const Config config =
                  config_for(3, 1, {kAdam, kOptimizerOnDisk, {"zerort.host_memory", "2MiB"}});
              const Rig rig(World::from_environment(), config, layers_of(1, 1 << 16));
            }),
            "with zero_optimization's offload_optimizer.device none");
  CHECK_HAS(start(2, "1 MB")[1], "so it needs smaller units or more hosts");
}

TEST_CASE("what would fit goes from the stage to compact state to disk", "[cpu]") {
  // A billion parameters take 16.1 GB at stage 2, and 9.1 with compact state. Their weights take 2.
  Model model;
  for (int i = 0; i < 100; ++i)
    model.add_unit(std::to_string(i)).add(std::to_string(i), {10'000'000});
  const auto advice = [&](const char* limit) {
    const Config config = config_for(1, 2, {kAdam, {"zerort.host_memory", limit}});
    return on_ranks(2, [&](World& world) {
      return error_of<MemoryError>([&] { start_engine(world, config, model); });
    })[0];
  };
  CHECK(advice("17GB").ends_with("with zero_optimization's stage 2"));
  CHECK(advice("10GB").ends_with("stage 2 and zerort.state compact"));
  CHECK(advice("3GB").ends_with("stage 3 and offload_optimizer.device nvme"));
  CHECK(advice("1GB").ends_with("offload_optimizer.device nvme and offload_param.device nvme"));
}

TEST_CASE("a plan beyond the host is left to the caller's own allocator", "[cpu]") {
  World::run_threads(1, [](World& world) {
    EngineOptions options{.log = [](LogLevel, std::string_view) {}};
    options.allocate = [](std::size_t) -> std::shared_ptr<void> {
      throw MemoryError("the arena is full");
    };
    const ParameterOptions local{.placement = Placement::rank_local};
    const std::vector<Tensor> tensors = layers_of(1, too_many_elements(), local);
    CHECK_HAS(error_of([&] { const Rig rig(world, config_for(2, 1), tensors, options); }),
              "the arena is full");
  });
}

TEST_CASE("a plan beyond the host is refused before anything is initialised", "[cpu]") {
  const ParameterOptions untouched{.init = [](std::span<float>) { throw Error("it has started"); }};
  for (const std::string& error : on_ranks(2, [&](World& world) {
         // Rank 0 alone is too large.
         std::vector<Tensor> tensors = layers_of(1, 8, untouched);
         const std::int64_t elements = world.rank() == 0 ? too_many_elements() : 4;
         tensors.push_back({"expert", {elements}, "0", {.placement = Placement::rank_local}});
         return error_of([&] { const Rig rig(world, config_for(2, 2), tensors); });
       })) {
    CHECK_HAS(error, "that it has available: this config needs ");
  }
}

TEST_CASE("available memory is the least that the host and each cgroup leave", "[cpu]") {
  const Scratch root;
  const auto write = [&](const std::string& name, const char* text) {
    std::filesystem::create_directories((root / name).parent_path());
    set_contents(root / name, text);
  };
  write("proc/meminfo", "MemTotal: 100 kB\nMemAvailable:  80 kB\nSwapFree: 8 kB\n");
  CHECK(available_memory(root.path()).bytes == 80 << 10);
  CHECK(available_memory(root.path()).swap_bytes == 8 << 10);

  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.max", "50000\n");
  write("sys/fs/cgroup/job/memory.current", "30000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 9\ninactive_file 4000\nactive_file 1000\n");
  write("sys/fs/cgroup/job/memory.swap.max", "0\n");
  CHECK(available_memory(root.path()).bytes == 25000);
  CHECK(available_memory(root.path()).swap_bytes == 0);

  write("proc/self/cgroup", "5:cpu:/other\n4:memory:/job\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "7000\n");
  write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "2000\n");
  CHECK(available_memory(root.path()).bytes == 5000);
}

TEST_CASE("only the rank that initialises a large tensor holds it whole") {
  constexpr std::int64_t kElements = (3 << 20) + 5;
  const ParameterOptions counting{.init =
                                      [](std::span<float> values) {
                                        for (std::size_t i = 0; i < values.size(); i += 1001)
                                          values[i] = static_cast<float>(i % 251);
                                      },
                                  .frozen = GENERATE(true, false)};
  Floats expected(kElements);
  counting.init(expected);
  const auto seen = on_ranks(3, [&](World& world) {
    Rig rig(world, config_for(3, 3),
            {{"w", {kElements}, "unit", counting}, {"zeros", {kElements / 2}}});
    const MemoryReport report = rig.engine.memory();
    const auto buffer = std::ranges::find(report.allocated, "initial values", &MemoryUse::label);
    const double from_zero = farthest_from(rig.read(1), 0);
    return std::pair(buffer->peak_bytes, rig.read(0) == expected && from_zero == 0);
  });
  CHECK(seen[0] == std::pair(4 * kElements, true));
  CHECK(seen[2] == std::pair(std::int64_t{4} << 20, true));
}

TEST_CASE("plan_memory gives the engine's own report, offloaded bytes included") {
  Config config = config_for(3, 2, {kAdam});
  if (!test_device().starts_with("cpu")) config.set("zerort.device", "cuda");
  if (test_device().ends_with("disk")) {
    for (const auto& [key, value] : {kOptimizerOnDisk, kWeightsOnDisk}) config.set(key, value);
  }
  if (test_device().ends_with("offload")) {
    config.set("zero_optimization.offload_optimizer.device", "cpu");
    config.set("zero_optimization.offload_param.device", "cpu");
  }
  Model model;
  Unit unit = model.add_unit("unit");
  const Parameter weight = unit.add("w", {1 << 19});
  const MemoryReport measured = on_ranks(2, [&](World& world) {
    Engine engine = start_engine(world, config, model);
    Scope scope = engine.backward(unit);
    engine.gradient_ready(engine.gradient(weight));
    scope.close();
    engine.step();
    return engine.memory();
  })[0];
  const MemoryReport planned = plan_memory(config, model, 2, 2);
  // The simulated GPU's inboxes are smaller than a real one's.
  const auto without_inboxes = [](const MemoryReport& report) {
    return report.total.peak_bytes - use_under(report, "inboxes").peak_bytes;
  };
  CHECK(without_inboxes(planned) == Approx(without_inboxes(measured)).epsilon(0.01));
  for (const MemoryUse& use : measured.allocated) {
    CAPTURE(use.label);
    if (use.label == "inboxes") continue;
    const auto plan = std::ranges::find(planned.allocated, use.label, &MemoryUse::label);
    REQUIRE(plan != planned.allocated.end());
    CHECK(plan->peak_bytes == Approx(use.peak_bytes).epsilon(0.01));
  }
}

}  // namespace zerort::test
