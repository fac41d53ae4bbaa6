// Times the engine's part of a training step, beside the floor that memory traffic sets. With state
// on disk it gives the traffic there instead, for bench/disk.py to set beside fio's.
#include <algorithm>
#include <cstdio>
#include <stdexcept>

#include "common/gpu.hpp"
#include "common/program.hpp"
#include "common/resident_memory.hpp"
#include "machine.hpp"
#include "reference.hpp"

namespace bench {
namespace {

struct Options {
  int steps = 8;
  int layers = 12;
  std::int64_t width = 768;
};

bool is_compact(const zerort::Config& config) { return config.get("zerort.state") == "compact"; }

bool uses_disk(const zerort::Engine& engine) {
  return std::ranges::any_of(engine.memory().allocated,
                             [](const auto& use) { return use.label.ends_with(" on disk"); });
}

/// What a rank of one CPU host must read and write in a step under AdamW, for each parameter.
double bytes_to_move(const zerort::Config& config, double ranks, double rounds) {
  const int stage = config.stage();
  const zerort::DType type = config.dtype();
  const double state_share = stage >= 1 ? 1 / ranks : 1;
  // Written once, and read once.
  const double gradients = rounds * 2 * static_cast<double>(size_of(type));
  const double sums = (2 * rounds - 1) * 4 * (stage >= 2 ? 1 / ranks : 1);
  const double late_reduction = stage < 2 && ranks > 1 ? 4 + 4 * state_share : 0;
  const double moments = is_compact(config) ? 2.0625 : 8;
  const double master = type != zerort::DType::bf16 ? 4 : is_compact(config) ? 3 : 4.125;
  const double update = (4 + 2 * (master + moments)) * state_share;
  // Only FP16 weights are apart from their masters. Stage 3 casts them twice a round.
  const double weights = type != zerort::DType::f16 ? 0
                         : stage == 3               ? 2 * rounds * 6 / ranks
                                                    : 2 * state_share;
  return gradients + sums + late_reduction + update + weights;
}

double sort_for_median(std::vector<double>& values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

void run(const Options& options, zerort::World& world, const zerort::Config& config) {
  constexpr double kMebibyte = 1 << 20;
  const bool on_gpu = config.device() == zerort::DeviceKind::cuda;
  const Table table(config.dtype());
  const Network network(options.layers, options.width, table);
  zerort::Engine engine(world, config, network.model);
  const bool counts_tokens = config.get("zerort.reduction.average") == "tokens";

  std::vector<zerort::StepResult> results;
  std::vector<double> times;
  // After every step, because a shared machine's bandwidth drifts from one second to the next.
  std::vector<double> bandwidths;
  const bool on_disk = uses_disk(engine);
  auto arrays = on_gpu || on_disk ? nullptr : std::make_unique<StreamingArrays>();
  std::int64_t disk_bytes = 0;
  for (int step = 0; step < options.steps; ++step) {
    disk_bytes = -bytes_through_disks();
    times.push_back(seconds_for(world, [&] {
      results.push_back(run_step(engine, network, table, counts_tokens));
      if (on_gpu) example::wait_for_gpu();
    }));
    disk_bytes += bytes_through_disks();
    if (!on_disk) bandwidths.push_back(on_gpu ? gpu_bandwidth(world) : arrays->bandwidth(world));
  }
  arrays.reset();
  world.barrier();
  // Nothing is freed in training, so this is its peak.
  const auto resident = static_cast<double>(example::proportional_set_size());
  double of_all_ranks[] = {resident, static_cast<double>(engine.memory().total.peak_bytes),
                           static_cast<double>(disk_bytes)};
  world.all_reduce(zerort::View(of_all_ranks, zerort::DType::f64, {3}));
  const std::optional<double> error =
      error_against_reference(engine, config, network.tensors, network.parameters, table, results);
  if (error && !(*error < (is_compact(config) ? 0.1 : 5e-5))) {
    throw std::runtime_error("the weights are off by " + std::to_string(*error) +
                             " of the distance moved");
  }
  if (!on_gpu) check_scopes(engine, network);
  if (world.rank() != 0) return;

  // The first step also touches each page for the first time.
  if (times.size() > 1) times.erase(times.begin());
  const double median = sort_for_median(times);
  const double ranks = engine.data_group().size();
  const double rounds = static_cast<double>(engine.micro_batches_per_step()) / ranks;
  std::printf("model      %zu tensors in %zu units, %.1f M parameters\n", network.tensors.size(),
              network.units.size(), network.elements / 1e6);
  std::printf("job        stage %d, %s state, %d rank(s) of %d thread(s), accumulation %g\n",
              config.stage(), is_compact(config) ? "compact" : "full", world.size(),
              world.threads(), rounds);
  std::printf("step       %.4f s (median of %zu; best %.4f s)\n", median, times.size(),
              times.front());
  if (on_disk) {
    std::printf("disk       %.3f GB read and written in a step by all ranks\n",
                of_all_ranks[2] / 1e9);
    std::printf("all ranks  %.0f MiB proportional set size; %.0f MiB the engines' peaks\n",
                of_all_ranks[0] / kMebibyte, of_all_ranks[1] / kMebibyte);
  } else {
    const double bandwidth = sort_for_median(bandwidths);
    const double bytes = network.elements * bytes_to_move(config, ranks, rounds);
    std::printf("floor      %.4f s (%.2f GB a rank at %.1f GB/s)\n", bytes / bandwidth, bytes / 1e9,
                bandwidth / 1e9);
    std::printf("ratio      %.2f x the floor\n", median * bandwidth / bytes);
  }
  std::printf("memory     %.0f MiB proportional set size; %.0f MiB the engine's peak\n",
              resident / kMebibyte,
              static_cast<double>(engine.memory().total.peak_bytes) / kMebibyte);
  if (error) {
    std::printf("weights    %.1e of the distance moved from a float64 AdamW\n", *error);
  } else {
    std::printf("weights    not checked: the reference is plain AdamW\n");
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  bench::Options options;
  example::Program program(
      "bench_step", "Time the engine on GPT-2's tensors, with the model's arithmetic left out");
  program.option("--steps", options.steps, "Steps to run", 1);
  program.option("--layers", options.layers, "Transformer layers", 0);
  program.option("--width", options.width, "The model's width", 1);
  return program.run(argc, argv, [&](zerort::World& world, zerort::Config& config) {
    bench::run(options, world, config);
  });
}
