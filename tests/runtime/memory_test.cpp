// What an engine holds, and when it lets go.
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "tests/runtime/rig.hpp"

namespace zerort::test {
namespace {

constexpr std::int64_t kMatrix = 40'000;
constexpr std::int64_t kVector = 200;
constexpr std::int64_t kLayer = kMatrix + kVector;

std::vector<Tensor> layers(int count) {
  std::vector<Tensor> tensors;
  for (int layer = 0; layer < count; ++layer) {
    const std::string unit = "h" + std::to_string(layer);
    tensors.push_back({unit + ".weight", {kMatrix}, unit});
    tensors.push_back({unit + ".bias", {kVector}, unit});
  }
  return tensors;
}

void micro_batch_through(Rig& rig) {
  for (const Unit& unit : rig.units) rig.engine.forward(unit).close();
  for (std::size_t layer = rig.units.size(); layer-- > 0;) {
    const Scope scope = rig.engine.backward(rig.units[layer]);
    for (const std::size_t tensor : {2 * layer + 1, 2 * layer}) {
      rig.engine.gradient_ready(rig.engine.gradient(rig.parameters[tensor]));
    }
  }
  rig.engine.step();
}

/// Rank 0's memory after each of six micro-batches, which make three steps.
std::vector<MemoryReport> memory_of(int layer_count, int stage, const Keys& keys) {
  const Config config = config_for(stage, 4, keys);
  return on_ranks(2, [&](World& world) {
    Rig rig(world, config, layers(layer_count));
    std::vector<MemoryReport> reports;
    for (int round = 0; round < 6; ++round) {
      micro_batch_through(rig);
      reports.push_back(rig.engine.memory());
    }
    return reports;
  })[0];
}

std::ptrdiff_t entries_in(const char* directory) {
  return std::distance(std::filesystem::directory_iterator(directory), {});
}

}  // namespace

TEST_CASE("live gradients stay flat as layers are added, and are gone after each pass") {
  const int stage = GENERATE(0, 1, 2, 3);
  const Keys keys = {{"zero_optimization.overlap_comm", GENERATE("false", "true")}};
  const std::vector<MemoryReport> shallow = memory_of(4, stage, keys);
  const std::vector<MemoryReport> deep = memory_of(16, stage, keys);
  CHECK(deep.back().live_gradients.peak_bytes == shallow.back().live_gradients.peak_bytes);
  CHECK(deep.back().live_gradients.peak_bytes <= 2 * kLayer * (keys[0].second == "true" ? 3 : 1));
  CHECK(bytes_under(deep.back(), "gradient buffers") ==
        bytes_under(shallow.back(), "gradient buffers"));
  for (const MemoryReport& report : deep) CHECK(report.live_gradients.current_bytes == 0);
}

TEST_CASE("deferred gradients pile up until the pass ends") {
  const MemoryReport report =
      memory_of(8, GENERATE(1, 2, 3), {{"bf16.immediate_grad_update", "false"}}).back();
  CHECK(report.live_gradients.peak_bytes == 8 * 2 * kLayer);
  CHECK(report.live_gradients.current_bytes == 0);
}

TEST_CASE("a steady step asks for no memory") {
  const std::vector<MemoryReport> reports =
      memory_of(6, GENERATE(0, 1, 2, 3),
                {kAdam, {"zero_optimization.overlap_comm", GENERATE("false", "true")}});
  CHECK(reports[0].allocations > 0);
  CHECK(reports.back().allocations == reports[0].allocations);
}

TEST_CASE("each stage holds no more than its formula") {
  const int stage = GENERATE(0, 1, 2, 3);
  const MemoryReport report = memory_of(8, stage, {kAdam}).back();
  const double bytes_a_parameter[] = {18, 6 + 12 / 2.0, 2 + 16 / 2.0, 16 / 2.0};
  const auto state = static_cast<double>(
      report.total.current_bytes - bytes_under(report, "gradient buffers") -
      bytes_under(report, "gather buffers") - bytes_under(report, "offload buffers") -
      bytes_under(report, "offloaded weights") - bytes_under(report, "inboxes"));
  CHECK(state <= 1.02 * bytes_a_parameter[stage] * 8 * kLayer);
  CHECK(report.total.peak_bytes == report.total.current_bytes);
}

TEST_CASE("stage 3 prefetches the next unit, within its limits") {
  const auto peak_in_layers = [](const Keys& keys) {
    return memory_of(5, 3, keys).back().gathered_weights.peak_bytes / (2 * kLayer);
  };
  CHECK(peak_in_layers({kOverlap}) == 2);
  CHECK(peak_in_layers({kOverlap, {"zero_optimization.stage3_max_live_parameters", "80000"}}) == 1);
  CHECK(peak_in_layers({kOverlap, {"zero_optimization.stage3_prefetch_bucket_size", "1000"}}) == 1);
  CHECK(peak_in_layers({{"zero_optimization.overlap_comm", "false"}}) == 1);
}

TEST_CASE("stage 3 keeps small parameters gathered, and refuses a large one outside its scope") {
  const Config config =
      config_for(3, 2, {{"zero_optimization.stage3_param_persistence_threshold", "200"}});
  for (const auto& [bias, error] : on_ranks(2, [&](World& world) {
         Rig rig(world, config, layers(1));
         rig.give(1, 3);
         rig.engine.step();
         return std::pair(get(rig.engine, rig.engine.weights(rig.parameters[1])),
                          error_of<InputError>([&] { rig.engine.weights(rig.parameters[0]); }));
       })) {
    CHECK(farthest_from(bias, -3) == 0);
    CHECK_HAS(error, "'h0.weight' is sharded at stage 3");
  }
}

TEST_CASE("evaluation and sampling leave training as it was") {
  const Config config = config_for(3, 4, {kOverlap});
  for (const Floats& seen : on_ranks(2, [&](World& world) {
         Rig rig(world, config, layers(3));
         Floats values;
         for (int round = 0; round < 4; ++round) {
           rig.give(2, 1);
           rig.engine.step();
           for (const std::size_t unit : {0, 2, 0}) rig.engine.forward(rig.units[unit]).close();
           const Scope all = rig.engine.gather_all();
           values.push_back(get(rig.engine, all[rig.parameters[2]]).back());
         }
         values.push_back(static_cast<float>(rig.engine.memory().gathered_weights.current_bytes));
         return values;
       })) {
    CHECK(seen == Floats{0, -1, -1, -2, 0});
  }
}

TEST_CASE("a late gradient is warned of once, and one declared unused holds nothing up") {
  const bool declare = GENERATE(false, true);
  const Config config =
      config_for(2, 1, {bucket(1000), {"zero_optimization.overlap_comm", "false"}});
  const auto [warnings, live] = on_ranks(1, [&](World& world) {
    std::vector<std::string> log;
    Rig rig(world, config, layers(3), {.log = [&](LogLevel level, std::string_view text) {
              if (level == LogLevel::warning) log.emplace_back(text);
            }});
    for (int step = 0; step < 2; ++step) {
      if (declare) rig.engine.gradient_unused(rig.parameters[5]);
      for (std::size_t tensor = 5; tensor-- > 0;) rig.give(tensor, 1);
      rig.engine.step();
    }
    return std::pair(log, rig.engine.memory().live_gradients.peak_bytes);
  })[0];
  CHECK((live > 2 * 3 * kMatrix) == !declare);
  REQUIRE(warnings.size() == (declare ? 0 : 1));
  if (!declare) CHECK_HAS(warnings[0], "'h2.bias' is late");
}

TEST_CASE("gradients that are out of order only within their unit get no warning") {
  const int warnings = on_ranks(1, [&](World& world) {
    int count = 0;
    Rig rig(world, config_for(2, 1, {bucket(1000)}), layers(3),
            {.log = [&](LogLevel level, std::string_view) {
              count += level == LogLevel::warning ? 1 : 0;
            }});
    for (const std::size_t tensor : {4, 5, 2, 3, 0, 1}) rig.give(tensor, 1);
    rig.engine.step();
    return count;
  })[0];
  CHECK(warnings == 0);
}

TEST_CASE("an observer sees each gradient become ready, and be released right after") {
  const Config config =
      config_for(GENERATE(1, 2), 2, {{"zero_optimization.overlap_comm", "false"}});
  for (const std::string& events : on_ranks(2, [&](World& world) {
         std::string seen;
         Rig rig(world, config, {{"a", {9}, "0"}, {"b", {9}, "1"}},
                 {.observe = [&](Parameter parameter, GradientEvent event) {
                   seen += event == GradientEvent::ready ? '+' : '-';
                   seen += parameter == rig.parameters[0] ? 'a' : 'b';
                 }});
         rig.give(1, 1);
         rig.hand_in(0, Floats(9));
         return seen;
       })) {
    CHECK(events == "+b-b+a-a");
  }
}

TEST_CASE("hooks may come from several threads at once") {
  const Config config =
      config_for(2, 2, {{"zero_optimization.overlap_comm", GENERATE("false", "true")}});
  for (const Floats& weights : on_ranks(2, [&](World& world) {
         Rig rig(world, config, layers(2));
         {
           std::vector<std::jthread> threads;
           threads.reserve(4);
           for (int i = 0; i < 4; ++i)
             threads.emplace_back([&, i] { rig.give(i, static_cast<float>(i)); });
         }
         rig.engine.step();
         return Floats{rig.read(0)[0], rig.read(1)[0], rig.read(2)[0], rig.read(3)[0]};
       })) {
    CHECK(weights == Floats{0, -1, -2, -3});
  }
}

TEST_CASE("engines leave no memory, threads or descriptors behind, however they end") {
  const auto run_engines = [](int count) {
    return on_ranks(2, [&](World& world) {
      std::int64_t live = 0;
      std::int64_t lent = 0;
      const auto allocate = [&](std::size_t bytes) {
        live += static_cast<std::int64_t>(bytes);
        ++lent;
        return std::shared_ptr<void>(std::aligned_alloc(256, (bytes + 255) / 256 * 256),
                                     [&live, bytes](void* data) {
                                       live -= static_cast<std::int64_t>(bytes);
                                       std::free(data);
                                     });
      };
      for (int i = 0; i < count; ++i) {
        Model model;
        const Parameter w = model.add_unit("unit").add("w", {100'000});
        Engine engine(world, config_for(i % 4, 4, {kAdam, kOverlap}), model,
                      {.log = [](LogLevel, std::string_view) {}, .allocate = allocate});
        for (int round = 0; round < i % 3; ++round) {
          engine.gradient_ready(engine.gradient(w));
          engine.step();
        }
        world.barrier();
        // A reduction that the other rank will never join is left waiting.
        if (world.rank() == i % 2) engine.gradient_ready(engine.gradient(w));
        if (i % 5 == 0) error_of([&] { engine.gradient_ready({}); });
      }
      return lent > 0 ? live : -1;
    });
  };
  run_engines(1);  // A sanitizer starts a thread of its own along with the first.
  const auto threads = entries_in("/proc/self/task");
  const auto descriptors = entries_in("/proc/self/fd");
  CHECK(run_engines(50) == std::vector<std::int64_t>{0, 0});
  // A thread that has been joined may take a moment more to leave the listing.
  for (int i = 0; i < 1000 && entries_in("/proc/self/task") > threads; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  CHECK(entries_in("/proc/self/task") <= threads);
  CHECK(entries_in("/proc/self/fd") == descriptors);
}

}  // namespace zerort::test
