#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <set>
#include <vector>

#include "comm/reduction/reduction_method.hpp"
#include "comm/world/world_state.hpp"
#include "tests/comm/ranks/suite.hpp"
#include "zerort/zerort.hpp"

namespace zerort::test {
namespace {

constexpr int kRounds = 2;

struct Mode {
  std::string algorithm;
  std::string average;
  std::string wire;
  std::string key;  // One more, as KEY=VALUE.
  /// What the log must say of the average.
  std::string words;

  Config config(int stage, int ranks) const {
    Config config = Config::parse(R"({"bf16": {"enabled": true}, "gradient_clipping": 0,
        "optimizer": {"type": "SGD", "params": {"lr": 1}},
        "zero_optimization": {"reduce_bucket_size": 2048}})");
    config.set("zero_optimization.stage", std::to_string(stage))
        .set("train_batch_size", std::to_string(kRounds * ranks))
        .set("train_micro_batch_size_per_gpu", "1")
        .set("zerort.reduction.algorithm", algorithm)
        .set("zerort.reduction.average", average);
    if (!wire.empty()) config.set("communication_data_type", wire);
    if (!key.empty()) config.set(key.substr(0, key.find('=')), key.substr(key.find('=') + 1));
    return config;
  }

  /// The relative error of one rounding on the wire.
  double epsilon(int stage) const {
    if (algorithm != "native" && stage >= 2) return 0x1p-24;
    if (wire == "bf16" || (wire.empty() && stage >= 2)) return 0x1p-8;
    return wire == "fp16" ? 0x1p-11 : 0x1p-24;
  }
};

/// The last is rank-local.
constexpr std::int64_t kSizes[] = {1, 257, 5003, 300, 77};
constexpr std::size_t kExpert = std::size(kSizes) - 1;

/// Micro-batch k's gradient. Every third micro-batch has none for the second parameter.
std::optional<float> gradient_of(std::int64_t k, std::size_t parameter, std::int64_t i) {
  if (parameter == 1 && k % 3 == 2) return std::nullopt;
  const float value = term_of(static_cast<int>(k), static_cast<std::int64_t>(parameter) * 9001 + i);
  return static_cast<float>(BFloat16(value));
}

std::int64_t tokens_in(std::int64_t k) { return 3 * k + 1; }

struct Run {
  Run(const World& world, const Config& config, std::span<const std::int64_t> sizes, bool expert) {
    Model model;
    unit = model.add_unit("unit");
    for (const std::int64_t size : sizes) {
      const bool local = expert && parameters.size() == kExpert;
      parameters.push_back(
          unit.add(fmt::format("p{}.{}", parameters.size(), local ? world.rank() : 0), {size},
                   {.placement = local ? Placement::rank_local : Placement::replicated}));
    }
    engine.emplace(world, config, model,
                   EngineOptions{.log = [this](LogLevel, std::string_view line) { log += line; }});
  }

  /// Up to the boundary, where it returns the norm.
  template <class Gradients>
  double accumulate(const Gradients& gradients, bool with_tokens) {
    while (true) {
      const std::int64_t k = *engine->micro_batch();
      Scope scope = engine->backward(unit);
      for (std::size_t index = parameters.size(); index-- > 0;) {
        if (!gradients(k, index, 0)) continue;
        Gradient loan = engine->gradient(parameters[index]);
        std::int64_t i = 0;
        for (BFloat16& value : loan.view().as<BFloat16>())
          value = BFloat16(*gradients(k, index, i++));
        engine->gradient_ready(std::move(loan));
      }
      scope.close();
      StepOptions options;
      if (with_tokens) options.tokens = tokens_in(k);
      if (const std::optional<double> norm = engine->finish_gradients(options)) return *norm;
    }
  }

  Unit unit;
  std::vector<Parameter> parameters;
  std::string log;
  std::optional<Engine> engine;
};

void check_mode(const World& world, const Mode& mode, int stage) {
  const std::string name = fmt::format("{}, {}, '{}', '{}' at stage {}", mode.algorithm,
                                       mode.average, mode.wire, mode.key, stage);
  const int ranks = world.size();
  const std::int64_t batches = kRounds * ranks;
  Run run(world, mode.config(stage, ranks), kSizes, true);
  expect(world.rank() != 0 || run.log.find(mode.words) != std::string::npos, "{}: the log is: {}",
         name, run.log);
  const double norm = run.accumulate(gradient_of, mode.average == "tokens");
  run.engine->apply();

  auto divisor = static_cast<double>(mode.key == "gradient_allreduce_op=sum" ? kRounds : batches);
  if (mode.average == "tokens") divisor = static_cast<double>(batches * (3 * batches - 1)) / 2;
  double squares = 0;
  double worst = 0;
  for (std::size_t index = 0; index < std::size(kSizes); ++index) {
    std::vector<float> weights(kSizes[index]);
    run.engine->read(run.parameters[index], Field::master, weights);
    for (int holder = 0; holder < (index == kExpert ? ranks : 1); ++holder) {
      for (std::int64_t i = 0; i < kSizes[index]; ++i) {
        double exact = 0;
        double size = 1e-2;
        for (std::int64_t k = holder; k < batches; k += index == kExpert ? ranks : 1) {
          exact += gradient_of(k, index, i).value_or(0);
          size += std::abs(gradient_of(k, index, i).value_or(0));
        }
        squares += std::pow(exact / divisor, 2);
        if (index == kExpert && holder != world.rank()) continue;
        const double error = std::abs(-weights[i] * divisor - exact) / size;
        // An expert's gradient meets no wire.
        const double epsilon = index == kExpert ? 0x1p-24 : mode.epsilon(stage);
        if (!(error <= (ranks + 1) * epsilon + 8 * 0x1p-24)) {
          expect(false, "{}: p{}[{}] is off by {}", name, index, i, error);
        }
        worst = std::max(worst, error);
      }
    }
  }
  expect(std::abs(norm / std::sqrt(squares) - 1) < mode.epsilon(stage) + 1e-6,
         "{}: the norm is {}, not {}", name, norm, std::sqrt(squares));
  if (ranks > 1 && mode.epsilon(stage) > 0x1p-24) {
    expect(worst > mode.epsilon(stage) / 16, "{}: an error of {} is not that wire's", name, worst);
  }
}

/// Gradients whose sum is beyond FP16, and whose mean is not.
void check_overflow(const World& world, const Mode& mode, bool fits) {
  const std::int64_t sizes[] = {10};
  Run run(world, mode.config(2, world.size()), sizes, false);
  const double norm =
      run.accumulate([](auto, auto, auto) { return std::optional(49152.0F); }, false);
  expect(fits ? std::abs(norm / (49152 * std::sqrt(10)) - 1) < 1e-2 : !std::isfinite(norm),
         "{} {} on FP16 has the norm {}", mode.average, mode.key, norm);
}

void check_traffic(const World& world, const Mode& mode, int stage, Topology topology) {
  const std::int64_t sizes[] = {kBlock * 30 * world.size()};
  const Config config = mode.config(stage, world.size());
  Run run(world, config, sizes, false);
  const auto sent = [&] {
    std::vector<std::int64_t> bytes = {world.network_bytes()};
    world.all_reduce(bytes);
    return bytes[0];
  };
  const std::int64_t before = sent();
  run.accumulate(gradient_of, false);
  const std::int64_t measured = sent() - before;
  Settings settings = settings_of(config);
  // What MPI's own sum sends is counted as NCCL's ring is.
  if (std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) settings.device = DeviceKind::cuda;
  const std::int64_t planned = reduction_traffic(settings, topology, sizes[0]).between_hosts *
                               world.size() * (stage >= 2 ? kRounds : 1);
  // The rest is the norm's 71 integers, and this test's own one.
  const std::int64_t rest = 8 * 72 * (world.size() + topology.hosts);
  expect(measured >= planned - world.size() && measured <= planned + rest,
         "{} on '{}' at stage {} sent {} bytes, not {}", mode.algorithm, mode.wire, stage, measured,
         planned);
}

}  // namespace

void check_reductions(World& world) {
  const std::string by_ranks = fmt::format("divided by {} before", world.size());
  std::vector<Mode> modes = {
      {"auto", "auto", "", "", "averaged after the sum"},
      {"native", "auto", "bf16", "", "native reduction in bf16, averaged in the collective"},
      {"native", "auto", "fp32", "", "native reduction in fp32, averaged by a pre-multiplied sum"},
      {"native", "in_collective", "", "", "averaged in the collective"},
      {"native", "in_collective", "fp32", "", "in fp32, averaged in the collective"},
      {"native", "before", "fp16", "", by_ranks},
      {"native", "before", "fp32", "prescale_gradients=true", by_ranks},
      {"native", "before", "", "gradient_predivide_factor=2.5", "divided by 2.5 before"}};
  for (const std::string algorithm : {"ordered", "hierarchical", "native"}) {
    modes.push_back({algorithm, "after", "bf16", "", algorithm});
    modes.push_back({algorithm, "tokens", "fp16", "", "averaged over tokens"});
    modes.push_back({algorithm, "auto", "fp32", "gradient_allreduce_op=sum", "summed over ranks"});
  }
  for (const Mode& mode : modes) {
    for (int stage = 0; stage <= 3; ++stage) check_mode(world, mode, stage);
  }
  if (world.size() == 1) return;
  check_overflow(world, {"native", "after", "fp16"}, false);
  check_overflow(world, {"native", "before", "fp16"}, true);
  check_overflow(world, {"native", "in_collective", "fp16"}, true);

  const Transport& transport = *WorldState::of(world).transport;
  std::multiset<int> hosts;
  for (int rank = 0; rank < world.size(); ++rank) hosts.insert(transport.host_of(rank));
  const Topology topology{world.size(), *hosts.rbegin() + 1};
  const auto even = [&](int host) { return hosts.count(host) == hosts.count(0); };
  if (!std::ranges::all_of(hosts, even)) return;
  for (const std::string algorithm : {"ordered", "hierarchical", "native"}) {
    for (const std::string wire : {"", "bf16"}) {
      for (const int stage : {1, 2})
        check_traffic(world, {algorithm, "auto", wire}, stage, topology);
    }
  }
}

}  // namespace zerort::test
