#include "runtime/planning/estimate.hpp"

#include <map>

#include "tests/support/check.hpp"
#include "tests/support/memory_report.hpp"
#include "zerort/zerort.hpp"

namespace zerort::test {
namespace {

/// Three layers between tied embeddings, with a frozen tensor in each.
struct SmallTransformer {
  SmallTransformer() {
    units.push_back(model.add_unit("embeddings"));
    const Parameter tokens = units.back().add("embed_tokens", {1500, 64});
    units.back().add("embed_positions", {128, 64});
    for (const std::string name : {"0", "1", "2"}) {
      Unit& unit = units.emplace_back(model.add_unit(name));
      unit.add(name + ".norm", {64});
      unit.add(name + ".frozen", {64, 64}, {.frozen = true});
      unit.add(name + ".in", {64, 600});
      unit.add(name + ".bias", {600});
      unit.add(name + ".out", {600, 64});
    }
    units.push_back(model.add_unit("head"));
    units.back().add("norm", {64});
    units.back().tie("lm_head", tokens);
  }

  void train_a_step(Engine& engine, const ModelSpec& spec) const {
    for (const Unit& unit : units) engine.forward(unit).close();
    std::map<std::size_t, Gradient> loans;
    for (std::size_t unit = units.size(); unit-- > 0;) {
      Scope scope = engine.backward(units[unit]);
      const std::vector<std::size_t>& members = spec.units[unit].parameters;
      for (auto index = members.rbegin(); index != members.rend(); ++index) {
        const ParameterSpec& parameter = spec.parameters[*index];
        if (!parameter.trainable()) continue;
        if (parameter.units.back() == unit) loans[*index] = engine.gradient(spec.handle(*index));
        if (parameter.units.front() == unit) engine.gradient_ready(std::move(loans[*index]));
      }
      scope.close();
    }
    engine.step();
  }

  Model model;
  std::vector<Unit> units;
};

}  // namespace

TEST_CASE("an estimate is what the engine goes on to allocate, under every label") {
  using Setting = std::pair<const char*, const char*>;
  const int stage = GENERATE(0, 1, 2, 3);
  const auto [key, value] = GENERATE(
      Setting{"optimizer.type", "AdamW"}, Setting{"optimizer.type", "SGD"},
      Setting{"optimizer.type", "Lamb"}, Setting{"optimizer.type", "Muon"},
      Setting{"zero_optimization.overlap_comm", "true"}, Setting{"bf16.enabled", "false"},
      Setting{"bf16.immediate_grad_update", "false"}, Setting{"communication_data_type", "bf16"},
      Setting{"zerort.reduction.algorithm", "native"});
  const int ranks = 2 + stage % 2;
  Config config = Config::parse(R"({"bf16": {"enabled": true}, "zero_optimization":
      {"reduce_bucket_size": 20000, "stage3_param_persistence_threshold": 1000}})");
  config.set("zero_optimization.stage", std::to_string(stage)).set(key, value);
  CAPTURE(stage, key, value);

  const SmallTransformer network;
  const ModelSpec spec = ModelSpec::snapshot(network.model, config.dtype());
  MemoryReport report;
  World::run_threads(ranks, [&](World& world) {
    Engine engine(world, config, network.model, {.log = [](LogLevel, std::string_view) {}});
    for (int step = 0; step < 2; ++step) network.train_a_step(engine, spec);
    if (world.rank() == 0) report = engine.memory();
  });

  const Estimate expected = estimate(settings_of(config), spec, {ranks, ranks});
  for (const MemoryEstimate& use : expected.memory) {
    CAPTURE(use.label);
    CHECK(use.bytes == Approx(use_under(report, use.label).peak_bytes).epsilon(0.01));
  }
  CHECK(expected.peak_bytes == Approx(report.total.peak_bytes).epsilon(0.01));
}

}  // namespace zerort::test
