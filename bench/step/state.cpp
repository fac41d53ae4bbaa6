// Sets engines side by side in one job: the two kinds of state at stages 2 and 3, or two sizes of
// model. They take their steps in turn, so that a machine's drift reaches all alike.
#include <algorithm>
#include <cstdio>
#include <deque>

#include "common/program.hpp"
#include "common/resident_memory.hpp"
#include "machine.hpp"
#include "workload.hpp"

namespace bench {
namespace {

struct Variant {
  int stage;
  std::string state;
  int layers = 12;
  std::int64_t width = 768;
  /// The variant whose time this one's is divided by.
  std::size_t beside = 0;
};

/// Collective.
double resident_bytes(const zerort::World& world) {
  world.barrier();
  std::vector<std::int64_t> bytes{example::proportional_set_size()};
  world.all_reduce(bytes);
  return static_cast<double>(bytes[0]);
}

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

struct Contender {
  Contender(const zerort::World& world, zerort::Config config, const Variant& variant,
            const Table& table)
      : bytes(-resident_bytes(world)),
        network(variant.layers, variant.width, table),
        engine(world,
               config.set("zero_optimization.stage", std::to_string(variant.stage))
                   .set("zerort.state", variant.state),
               network.model, {.log = [](zerort::LogLevel, std::string_view) {}}) {
    run_step(engine, network, table, /*counts_tokens=*/false);
    bytes += resident_bytes(world);
  }

  double bytes;
  Network network;
  zerort::Engine engine;
  std::vector<double> seconds;
};

void compare(const zerort::World& world, const zerort::Config& config,
             const std::vector<Variant>& variants, int steps) {
  const Table table(config.dtype());
  std::deque<Contender> contenders;
  for (const Variant& variant : variants) contenders.emplace_back(world, config, variant, table);
  for (int step = 0; step < steps; ++step) {
    for (Contender& each : contenders) {
      each.seconds.push_back(seconds_for(
          world, [&] { run_step(each.engine, each.network, table, /*counts_tokens=*/false); }));
    }
  }
  if (world.rank() != 0) return;

  std::printf("row  parameters  stage  state    bytes each    step  time each\n");
  for (std::size_t row = 0; row < variants.size(); ++row) {
    const Variant& variant = variants[row];
    const Contender& own = contenders[row];
    const Contender& other = contenders[variant.beside];
    std::vector<double> ratios(steps);
    for (int step = 0; step < steps; ++step) {
      ratios[step] =
          own.seconds[step] / own.network.elements / (other.seconds[step] / other.network.elements);
    }
    std::printf("%3zu  %9.0fM  %5d  %-7s  %10.2f  %.3f s  %.2f x row %zu\n", row + 1,
                own.network.elements / 1e6, variant.stage, variant.state.c_str(),
                own.bytes / own.network.elements, median_of(own.seconds), median_of(ratios),
                variant.beside + 1);
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  int steps = 21;
  bool sizes = false;
  example::Program program("bench_state", "Compare stages and kinds of state on GPT-2's tensors");
  program.option("--steps", steps, "Timed steps of each engine", 1);
  program.flag("--sizes", sizes, "Compare 124M and 1010M parameters instead, which needs 20 GB");
  return program.run(argc, argv, [&](zerort::World& world, zerort::Config& config) {
    const int stage = config.stage();
    const std::string state = config.get("zerort.state").value_or("full");
    using Variants = std::vector<bench::Variant>;
    bench::compare(world, config,
                   sizes ? Variants{{stage, state}, {stage, state, 48, 1280}}
                         : Variants{{2, "full"},
                                    {3, "full"},
                                    {2, "compact"},
                                    {.stage = 3, .state = "compact", .beside = 1}},
                   steps);
  });
}
