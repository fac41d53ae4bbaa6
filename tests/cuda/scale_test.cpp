// What a step asks of NCCL, the GPU and the hosts, as the job grows.
#include <filesystem>
#include <map>
#include <set>

#include "base/json.hpp"
#include "cli/stand_in.hpp"
#include "runtime/planning/estimate.hpp"
#include "runtime/runtime.hpp"
#include "tests/support/check.hpp"
#include "tests/support/child.hpp"
#include "tests/support/memory_report.hpp"
#include "tests/support/simulated_gpu.hpp"
#include "tests/support/simulated_hosts.hpp"

namespace zerort::test {
namespace {

using Assignments = std::vector<std::pair<std::string, std::string>>;

constexpr const char* kGpuJob = R"({"bf16": {"enabled": true}, "zerort": {"device": "cuda"},
  "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 1000}})";

Config gpu_job(const Assignments& keys) {
  Config config = Config::parse(kGpuJob);
  for (const auto& [key, value] : keys) config.set(key, value);
  return config;
}

Json planned_stage(const std::string& parameters, const Cluster& cluster, const Assignments& keys) {
  const Scratch scratch;
  set_contents(scratch / "ds.json", kGpuJob);
  Words words{ZERORT_BIN_DIR "/zerort",
              "plan",
              scratch / "ds.json",
              "--parameters",
              parameters,
              "--json",
              "--ranks",
              std::to_string(cluster.ranks),
              "--ranks-per-host",
              std::to_string(cluster.ranks_per_host)};
  if (!cluster.peer_memory) words.emplace_back("--no-nvlink");
  for (const auto& [key, value] : keys) words.insert(words.end(), {"--set", key + "=" + value});
  const Json plan = Json::parse(run_to_end(words).out);
  return plan["stages"][plan["stage"].get<int>()];
}

/// The model that `zerort plan` takes for a million parameters, with handles to its units.
struct Transformer {
  Transformer() {
    const ModelSpec shape = ModelSpec::snapshot(cli::StandIn(1'000'000).declare(1), DType::bf16);
    for (const UnitSpec& each : shape.units) {
      Unit& unit = units.emplace_back(model.add_unit(each.name));
      for (const std::size_t index : each.parameters) {
        const ParameterSpec& spec = shape.parameters[index];
        if (index < parameters.size()) {
          unit.tie(spec.tied_names.front(), parameters[index]);
        } else {
          parameters.push_back(unit.add(spec.name, spec.shape));
        }
      }
    }
  }

  StepResult micro_batch(Engine& engine) const {
    const ModelSpec& spec = Runtime::of(engine).job.model;
    for (const Unit& unit : units) engine.forward(unit).close();
    for (std::size_t unit = units.size(); unit-- > 0;) {
      const Scope scope = engine.backward(units[unit]);
      for (const std::size_t index : spec.units[unit].parameters) {
        if (spec.parameters[index].units.front() != unit) continue;
        engine.gradient_ready(engine.gradient(parameters[index]));
      }
    }
    return engine.step();
  }

  Model model;
  std::vector<Unit> units;
  std::vector<Parameter> parameters;
};

std::set<std::filesystem::path> threads_now() {
  return {std::filesystem::directory_iterator("/proc/self/task"), {}};
}

/// Rank 0's, in the last step.
struct Observed {
  SimulatedCounts counts;
  std::int64_t messages = 0;
  std::int64_t network_bytes = 0;  ///< All the ranks'.
  bool new_threads = false;
  MemoryReport memory;
};

Observed observe(const Cluster& cluster, const Assignments& keys, int steps = 1) {
  const Transformer network;
  const MakeBackend backend =
      simulated_backend({.peer_memory = cluster.peer_memory, .inbox_bytes = cluster.inbox_bytes});
  Observed first;
  std::atomic<std::int64_t> network_bytes = 0;
  const auto body = [&](World& world, const MessagesSent& messages) {
    Engine engine = Runtime::start(world, gpu_job(keys), network.model,
                                   {.log = [](LogLevel, std::string_view) {}}, backend);
    const auto& gpu = static_cast<const SimulatedGpu&>(Runtime::of(engine).device());
    Observed last;
    for (int step = 0; step < steps; ++step) {
      world.barrier();
      const Observed before{gpu.counts, messages(), world.network_bytes()};
      const auto threads = threads_now();
      while (!network.micro_batch(engine).boundary) {
      }
      last = {gpu.counts - before.counts, messages() - before.messages,
              world.network_bytes() - before.network_bytes,
              !std::ranges::includes(threads, threads_now()), engine.memory()};
    }
    network_bytes += last.network_bytes;
    if (world.rank() == 0) first = last;
    world.barrier();
  };
  run_on_hosts(hosts_of(cluster.ranks, cluster.ranks_per_host), body);
  first.network_bytes = network_bytes;
  return first;
}

/// The real inboxes of 64 ranks would take gigabytes. This holds the model's largest round too.
constexpr std::int64_t kSmallInbox = 2 << 20;

void check_counts(const Cluster& cluster, const Assignments& keys) {
  CAPTURE(cluster.ranks, cluster.ranks_per_host, keys);
  const Json planned = planned_stage("1M", cluster, keys)["collectives"];
  const SimulatedCounts counted = observe(cluster, keys).counts;
  CHECK(counted.gather_calls > 0);
  CHECK(planned["gather"] == counted.gather_calls);
  CHECK(planned["reduce"] == counted.reduce_calls);
}

std::pair<std::string, std::string> algorithm(const char* name) {
  return {"zerort.reduction.algorithm", name};
}
std::pair<std::string, std::string> at_stage(int stage) {
  return {"zero_optimization.stage", std::to_string(stage)};
}
std::pair<std::string, std::string> accumulating(int rounds) {
  return {"gradient_accumulation_steps", std::to_string(rounds)};
}

}  // namespace

TEST_CASE("plan's counts are the calls that the stand-in for NCCL gets on 2 and 8 ranks") {
  check_counts({2, 2}, {});
  check_counts({2, 2, false}, {at_stage(0)});
  check_counts({2, 1}, {at_stage(2), accumulating(3)});
  check_counts({8, 8, true, kSmallInbox}, {algorithm("native"), accumulating(2)});
  check_counts({8, 4, false, 2 * kSmallInbox}, {at_stage(1)});
  check_counts({8, 2, true, kSmallInbox}, {{"optimizer.type", "Muon"}});
}

TEST_CASE("plan's counts are the calls that the stand-in for NCCL gets on 64 ranks") {
  check_counts({64, 8, true, kSmallInbox},
               {algorithm(GENERATE("ordered", "hierarchical", "native"))});
}

TEST_CASE("an estimate has the inboxes, the calls and the bytes of a job that takes many rounds") {
  const Cluster cluster{4, 2, GENERATE(true, false), 64 << 10};
  const Assignments keys{algorithm(GENERATE("ordered", "hierarchical", "native")),
                         {"zero_optimization.reduce_bucket_size", "30000"}};
  CAPTURE(cluster.peer_memory, keys);
  const Observed observed = observe(cluster, keys);
  const Estimate planned = estimate(settings_of(gpu_job(keys)),
                                    ModelSpec::snapshot(Transformer().model, DType::bf16), cluster);
  CHECK(planned.communication.counts.reduce_calls == observed.counts.reduce_calls);
  // The hosts' own meetings are counted too.
  CHECK(observed.network_bytes ==
        Approx(4 * planned.communication.sent().between_hosts).epsilon(0.02));
  for (const char* label : {"inboxes", "reduction buffers", "gather buffers"}) {
    CHECK(use_under(planned.report, label).peak_bytes ==
          use_under(observed.memory, label).peak_bytes);
  }
  CHECK((use_under(observed.memory, "inboxes").peak_bytes >= cluster.inbox_bytes) ==
        (keys[0].second != "native"));
}

TEST_CASE("an estimate has the calls, the bytes and the memory of sharding within hosts") {
  const Cluster cluster{4, 2, GENERATE(true, false), kSmallInbox};
  const Assignments keys{algorithm(cluster.peer_memory ? "auto" : "native"),
                         accumulating(3),
                         {"zerort.sharding.weights", "host"},
                         {"zerort.sharding.gradients", "host"}};
  const Observed observed = observe(cluster, keys, 2);
  const Estimate planned = estimate(settings_of(gpu_job(keys)),
                                    ModelSpec::snapshot(Transformer().model, DType::bf16), cluster);
  CHECK(planned.communication.counts.gather_calls == observed.counts.gather_calls);
  CHECK(planned.communication.counts.reduce_calls == observed.counts.reduce_calls);
  CHECK(observed.network_bytes ==
        Approx(4 * planned.communication.sent().between_hosts).epsilon(0.02));
  for (const char* label : {"weights", "gradient sums", "inboxes", "reduction buffers"}) {
    CHECK(use_under(planned.report, label).peak_bytes ==
          use_under(observed.memory, label).peak_bytes);
  }
}

TEST_CASE("7B on 1,024 GPUs makes no more calls than on 8") {
  const auto counts = [](int ranks, const char* name) {
    return planned_stage(
        "7B", {ranks, 8},
        {algorithm(name),
         {"zero_optimization.stage3_param_persistence_threshold", "1e5"}})["collectives"];
  };
  // Each of the 32 layers and the positions is gathered twice, the tied matrix three times, and
  // after the update once the small tensors of each layer and of the head.
  CHECK(counts(8, "ordered")["gather"] == 2 * 33 + 3 + 33);
  CHECK(counts(1024, "hierarchical")["gather"] == counts(8, "ordered")["gather"]);
  CHECK(counts(1024, "native")["gather"] == counts(8, "native")["gather"]);
  CHECK(counts(1024, "native")["reduce"] <= counts(8, "native")["reduce"]);
}

TEST_CASE("the launches of a hierarchical reduction do not grow with the hosts") {
  const auto launches = [](int hosts) {
    return observe({2 * hosts, 2, true, kSmallInbox}, {}).counts.launches;
  };
  CHECK(launches(8) <= launches(2));
}

TEST_CASE("a steady step leaves no new thread, and the hosts meet only at the boundary") {
  const Cluster cluster{4, 2, true, 1 << 20};
  const Observed one = observe(cluster, {}, 2);
  const Observed three = observe(cluster, {accumulating(3)}, 2);
  CHECK(!three.new_threads);
  CHECK(three.counts.gather_calls > 2 * one.counts.gather_calls);
  CHECK(three.messages == one.messages);
  const Observed checked = observe(cluster, {{"zerort.check_collectives", "true"}}, 2);
  CHECK(checked.messages > one.messages + one.counts.gather_calls);
}

}  // namespace zerort::test
