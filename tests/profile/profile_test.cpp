#include <map>
#include <nlohmann/json.hpp>
#include <regex>
#include <thread>

#include "memory/timeline.hpp"
#include "tests/support/check.hpp"
#include "tests/support/child.hpp"
#include "zerort/zerort.hpp"

namespace zerort::test {
namespace {

using Json = nlohmann::json;

constexpr int kLayers = 4;
constexpr std::int64_t kElements = 4096;
constexpr std::int64_t kLayerBytes = 2 * kElements;

struct Job {
  Job(const World& world, const std::string& prefix, const Config& config = stage(2),
      const std::string& stem = "w")
      : engine(world, Config(config).set("zerort.profile", Json(prefix).dump()), declare(stem),
               {.log = [this](LogLevel, std::string_view text) { log += text; }}) {}

  static Config stage(int number) {
    return Config::parse(R"({"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": true},
                             "optimizer": {"type": "Adam"}})")
        .set("zero_optimization.stage", std::to_string(number))
        .set("zero_optimization.stage3_param_persistence_threshold", "0");
  }

  Model declare(const std::string& stem) {
    Model model;
    for (int i = 0; i < kLayers; ++i) {
      units.push_back(model.add_unit(stem + "unit" + std::to_string(i)));
      weights.push_back(units.back().add(stem + std::to_string(i), {kElements}));
    }
    return model;
  }

  void pass() {
    for (const Unit& unit : units) engine.forward(unit).close();
    for (int i = kLayers; i-- > 0;) {
      Scope scope = engine.backward(units[i]);
      engine.gradient_ready(engine.gradient(weights[i]));
      scope.close();
    }
  }

  void train(int steps) {
    for (int step = 0; step < steps; ++step) {
      pass();
      engine.step();
    }
  }

  std::string log;
  std::vector<Unit> units;
  std::vector<Parameter> weights;
  Engine engine;
};

std::vector<Json> runs_on(const std::filesystem::path& file) {
  const std::string page = contents_of(file);
  const std::string opening = "<script type=\"application/json\">";
  std::vector<Json> runs;
  for (auto at = page.find(opening); at != std::string::npos; at = page.find(opening, at)) {
    at += opening.size();
    runs.push_back(Json::parse(page.substr(at, page.find('<', at) - at)));
  }
  return runs;
}

std::vector<Json> events_in(const std::filesystem::path& file, int rank, const std::string& kind) {
  const Json trace = Json::parse(contents_of(file));
  std::vector<Json> events;
  for (const Json& event : trace.at("traceEvents")) {
    if (event.at("pid") == rank + 1 && event.value("cat", "") == kind) events.push_back(event);
  }
  return events;
}

}  // namespace

TEST_CASE("the time that a hook waits for a late rank is in the engine's report") {
  const Scratch folder;
  TimeReport times;
  World::run_threads(2, [&](World& world) {
    Job job(world, folder / "p");
    if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(300));
    job.train(1);
    if (world.rank() == 0) times = job.engine.times();
  });
  CHECK(times.reduce > 0.05);
  CHECK(times.waiting > 0.05);
  CHECK(times.update > 0);
}

TEST_CASE("a profile has the first three steps of every rank, and the engine's own peaks") {
  const Scratch folder;
  const int stage = GENERATE(0, 1, 2, 3);
  const std::string overlap = GENERATE("false", "true");
  std::vector<MemoryReport> reports(2);
  World::run_threads(2, [&](World& world) {
    Job job(world, folder / "p", Job::stage(stage).set("zero_optimization.overlap_comm", overlap));
    job.train(5);
    reports[world.rank()] = job.engine.memory();
  });
  REQUIRE(names_in(folder.path()) == Words{"p.html", "p.trace.json"});
  const Json ranks = runs_on(folder / "p.html").at(0).at("ranks");
  for (int rank = 0; rank < 2; ++rank) {
    const auto events = [&](const char* kind) {
      return events_in(folder / "p.trace.json", rank, kind);
    };
    const std::int64_t total = reports[rank].total.peak_bytes;
    CHECK(std::abs(ranks.at(rank).at("planned").get<std::int64_t>() - total) < total / 100);
    CHECK(events("hook").size() == 3 * kLayers);
    CHECK(events("hook").at(0).at("name") == "w3");
    CHECK(events("forward").size() == 3 * kLayers);
    CHECK(events("collective").size() >= 3 * kLayers);
    Words phases;
    for (const Json& event : events("phase")) phases.push_back(event.at("name"));
    CHECK(phases == Words{"start-up", "forward", "backward", "reduce", "update", "forward",
                          "backward", "reduce", "update", "forward", "backward", "reduce",
                          "update"});

    std::map<std::string, std::int64_t> highest;
    for (const Json& event : events("memory")) {
      std::int64_t& peak = highest[event.at("name")];
      peak = std::max<std::int64_t>(peak, event.at("args").at("bytes"));
    }
    std::vector<MemoryUse> uses = reports[rank].allocated;
    uses.insert(uses.end(), {reports[rank].total, reports[rank].live_gradients,
                             reports[rank].gathered_weights});
    for (const MemoryUse& use : uses) {
      CHECK(highest.at(use.label) == use.peak_bytes);
      CHECK(ranks.at(rank).at("peaks").at(use.label) == use.peak_bytes);
    }
  }
  CHECK(ranks[0].at("timeline").is_null() != ranks[1].at("timeline").is_null());
}

TEST_CASE("on the timeline, gradients pile up only when they are deferred") {
  const Scratch folder;
  const bool immediate = GENERATE(false, true);
  World::run_threads(1, [&](World& world) {
    const Config config =
        Job::stage(2).set("bf16.immediate_grad_update", immediate ? "true" : "false");
    Job(world, folder / "p", config).train(1);
  });
  const Json timeline = runs_on(folder / "p.html").at(0).at("ranks").at(0).at("timeline");
  std::vector<std::int64_t> layers;
  for (const Json& sample : timeline.at("samples")) {
    if (sample[1] == "live gradients") layers.push_back(sample[2].get<int>() / kLayerBytes);
  }
  CHECK(layers == (immediate ? std::vector<std::int64_t>{0, 1, 0, 1, 0, 1, 0, 1, 0}
                             : std::vector<std::int64_t>{0, 1, 2, 3, 4, 3, 2, 1, 0}));
}

TEST_CASE("a profile shows what the program holds between its forward and backward passes") {
  constexpr std::int64_t kActivation = 8 << 20;
  const bool keeps = GENERATE(true, false);
  const Scratch folder;
  Job job(World::from_environment(), folder / "p");
  for (int step = 0; step < 2; ++step) {
    std::vector<std::string> kept(kLayers);
    for (int i = 0; i < kLayers; ++i) {
      const Scope scope = job.engine.forward(job.units[i]);
      kept[keeps ? i : 0].resize(kActivation);
    }
    job.engine.backward(job.units.back()).close();
    kept.clear();
    job.engine.step();
  }
  const Json peaks = runs_on(folder / "p.html").at(0).at("ranks").at(0).at("peaks");
  CHECK(peaks.at("activations").get<double>() ==
        Approx(kActivation * (keeps ? kLayers : 1)).epsilon(0.02));
  CHECK(peaks.at("total") == job.engine.memory().total.peak_bytes);
}

TEST_CASE("a rank that waits for a late peer shows it") {
  const Scratch folder;
  World::run_threads(2, [&](World& world) {
    Job job(world, folder / "p");
    if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    job.train(1);
  });
  CHECK_FALSE(events_in(folder / "p.trace.json", 0, "wait").empty());
}

TEST_CASE("a run that ends within its first step leaves a profile for each rank") {
  const Scratch folder;
  World::run_threads(2, [&](World& world) {
    Job job(world, folder / "p");
    job.pass();
    world.barrier();
  });
  CHECK(names_in(folder.path()) ==
        Words{"p.html", "p.rank1.html", "p.rank1.trace.json", "p.trace.json"});
  CHECK(events_in(folder / "p.rank1.trace.json", 1, "hook").size() == kLayers);
}

TEST_CASE("ranks may name different prefixes, or none") {
  const Scratch folder;
  const Words prefixes{"", folder / "a", folder / "b"};
  World::run_threads(3, [&](World& world) { Job(world, prefixes[world.rank()]).train(4); });
  CHECK(names_in(folder.path()) == Words{"a.html", "a.trace.json", "b.html", "b.trace.json"});
  CHECK(events_in(folder / "b.trace.json", 0, "hook").size() == 3 * kLayers);
}

TEST_CASE("a prefix that cannot be written is an error on every rank, at start-up") {
  const Scratch folder;
  std::filesystem::create_directory(folder / "taken.trace.json");
  const std::string prefix = folder / GENERATE("absent/p", "taken", "");
  Words errors(2);
  World::run_threads(2, [&](World& world) {
    errors[world.rank()] = error_of<InputError>([&] { Job(world, prefix).train(0); });
  });
  for (const std::string& error : errors) CHECK_HAS(error, "zerort.profile is '" + prefix + "'");
  CHECK(names_in(folder.path()) == Words{"taken.trace.json"});
}

TEST_CASE("a profile that can no longer be written is a warning, and training goes on") {
  const Scratch folder;
  std::filesystem::create_directory(folder / "gone");
  Words logs(2);
  World::run_threads(2, [&](World& world) {
    Job job(world, folder / "gone/p");
    if (world.rank() == 0) std::filesystem::remove(folder / "gone");
    job.train(4);
    logs[world.rank()] = job.log;
  });
  CHECK_HAS(logs[0], "the profile was not written");
}

TEST_CASE("names stay text") {
  const Scratch folder;
  const std::string name = "</script><!--<b>\"\\&\n{}";
  World::run_threads(
      1, [&](World& world) { Job(world, folder / "p", Job::stage(3), name + "\xff").train(1); });
  const Json timeline = runs_on(folder / "p.html").at(0).at("ranks").at(0).at("timeline");
  CHECK_HAS(timeline.at("calls").at(0).at(1), name);
  CHECK(contents_of(folder / "p.html").find("<b>") == std::string::npos);
  CHECK_HAS(events_in(folder / "p.trace.json", 0, "hook").at(0).at("name"), name);
}

TEST_CASE("a timeline records nothing until it starts, nor once it is full") {
  Timeline timeline;
  timeline.sample("early", 1);
  timeline.start(10);
  for (int bytes = 1; bytes < 100; ++bytes) timeline.sample("held", bytes);
  const Timeline::Recording recording = timeline.read();
  CHECK(recording.full);
  REQUIRE(recording.entries.size() == 10);
  CHECK(recording.entries.front().name == "start-up");
  CHECK(recording.entries.back().amount == 9);
}

TEST_CASE("plan_memory refuses a job with no ranks") {
  CHECK_HAS(error_of<InputError>([] { plan_memory(Job::stage(2), Model(), 0, 1); }), "0 ranks");
}

TEST_CASE("memory_profile draws eight runs on one page, and each peaks where the plan said") {
  const Scratch folder;
  const Finished run =
      run_to_end(launched(2, {ZERORT_BIN_DIR "/memory_profile", "--config",
                              ZERORT_SOURCE_DIR "/examples/memory_profile/config.json", "--layers",
                              "4", "--width", "384", "--steps", "1", "--out", folder / "out"}));
  INFO(run.err);
  REQUIRE(run.code == 0);
  CHECK(runs_on(folder / "out/index.html").size() == 8);
  const std::regex agreed(R"(  total( +([0-9.]+) +\2){4}\n)");
  INFO(run.out);
  CHECK(std::distance(std::sregex_iterator(run.out.begin(), run.out.end(), agreed), {}) == 2);
}

}  // namespace zerort::test
