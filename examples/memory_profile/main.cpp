// Trains one model at each stage, releasing gradients at once and deferring them. It prints what
// each run held, and joins the runs' memory reports into one page.
#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <zerort/zerort.hpp>

#include "common/program.hpp"
#include "common/resident_memory.hpp"
#include "network.hpp"

namespace {

struct Options {
  std::string out = "memory-profile";
  int layers = 16;
  std::int64_t width = 1024;
  int steps = 2;
};

struct Run {
  int stage;
  bool immediate;
  std::string prefix;
  zerort::MemoryReport planned;
  zerort::MemoryReport measured;
  /// How far the system says that the process grew.
  std::int64_t system_bytes = 0;
};

int ranks_per_host(const zerort::World& world) {
  const std::vector<std::int64_t> mine{world.local_rank()};
  std::vector<std::int64_t> all(world.size());
  world.all_gather(mine, all);
  return static_cast<int>(std::ranges::max(all)) + 1;
}

void train(const zerort::World& world, zerort::Config config, const Options& options, Run& run) {
  config.set("zero_optimization.stage", std::to_string(run.stage))
      .set("bf16.immediate_grad_update", run.immediate ? "true" : "false")
      .set("zerort.device", "cpu")
      .set("zerort.profile", run.prefix);
  const Network network(options.layers, options.width);
  run.planned = plan_memory(config, network.model(), world.size(), ranks_per_host(world));

  const std::int64_t before = example::proportional_set_size();
  const auto warnings_only = [](zerort::LogLevel level, std::string_view text) {
    if (level == zerort::LogLevel::info) return;
    std::fprintf(stderr, "warning: %s\n", std::string(text).c_str());
  };
  zerort::Engine engine(world, config, network.model(), {.log = warnings_only});
  while (engine.progress().steps < options.steps) {
    network.run_micro_batch(engine);
    engine.step();
  }
  // Pools never shrink, so this is the peak of training.
  run.system_bytes = example::proportional_set_size() - before;
  run.measured = engine.memory();
  world.barrier();  // A rank that left sooner would raise the others' share of common memory.
}

double mebibytes(std::int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

double peak_of(const zerort::MemoryReport& report, const std::string& label) {
  const auto use = std::ranges::find(report.allocated, label, &zerort::MemoryUse::label);
  return use == report.allocated.end() ? 0 : mebibytes(use->peak_bytes);
}

void print_table(const std::vector<Run>& runs, bool immediate) {
  std::vector<std::string> labels;
  for (const Run& run : runs) {
    for (const zerort::MemoryUse& use : run.measured.allocated) {
      if (std::ranges::count(labels, use.label) == 0) labels.push_back(use.label);
    }
  }
  const auto row = [&](const std::string& label, const auto& print_cell) {
    std::printf("%-27s", label.c_str());
    for (const Run& run : runs) {
      if (run.immediate == immediate) print_cell(run);
    }
    std::printf("\n");
  };
  const auto both = [](double peak, double plan) { std::printf("%9.1f%7.1f", peak, plan); };
  const auto alone = [](std::int64_t peak) { std::printf("%9.1f%7s", mebibytes(peak), "-"); };

  row(immediate ? "Gradients released at once" : "Gradients deferred",
      [](const Run& run) { std::printf("%15s%d", "stage ", run.stage); });
  row("MiB on rank 0", [](const Run&) { std::printf("%9s%7s", "peak", "plan"); });
  for (const std::string& label : labels) {
    row("  " + label,
        [&](const Run& run) { both(peak_of(run.measured, label), peak_of(run.planned, label)); });
  }
  row("  total", [&](const Run& run) {
    both(mebibytes(run.measured.total.peak_bytes), mebibytes(run.planned.total.peak_bytes));
  });
  row("  as the system saw it", [&](const Run& run) { alone(run.system_bytes); });
  row("  live gradients", [&](const Run& run) { alone(run.measured.live_gradients.peak_bytes); });
  std::printf("\n");
}

/// A page draws every run in its file, on one scale.
void join_pages(const std::vector<Run>& runs, const std::string& path) {
  std::ofstream page(path);
  for (const Run& run : runs) {
    page << std::ifstream(run.prefix + ".html").rdbuf();
    if (!page.flush()) throw std::runtime_error("cannot copy " + run.prefix + ".html to " + path);
    std::filesystem::remove(run.prefix + ".html");
  }
}

void compare(const zerort::World& world, const zerort::Config& config, const Options& options) {
  const std::filesystem::path folder = options.out;
  if (world.rank() == 0) {
    std::error_code reported_by_the_engine;
    create_directories(folder, reported_by_the_engine);
  }
  std::vector<Run> runs;
  for (int stage = 0; stage <= 3; ++stage) {
    for (const bool immediate : {false, true}) {
      const std::string name = "stage" + std::to_string(stage) + (immediate ? "" : "-deferred");
      train(world, config, options, runs.emplace_back(Run{stage, immediate, folder / name}));
    }
  }
  if (world.rank() != 0) return;
  print_table(runs, false);
  print_table(runs, true);
  join_pages(runs, folder / "index.html");
  std::printf("Open %s. Each run's trace is beside it.\n", (folder / "index.html").c_str());
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  example::Program program("memory_profile", "Shows where memory goes at each stage of ZeRO.");
  program.option("--out", options.out, "The folder for the page and the traces");
  program.option("--layers", options.layers, "Layers, each one square matrix", 1);
  program.option("--width", options.width, "A matrix's side", 1);
  program.option("--steps", options.steps, "Steps in each run", 1);
  return program.run(argc, argv,
                     [&](auto& world, auto& config) { compare(world, config, options); });
}
