// Reduces the same gradients in every mode, and prints each one's error and bytes:
// zerort launch -n 3 reductions --config configs/zero2.json
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <utility>
#include <vector>
#include <zerort/zerort.hpp>

#include "common/program.hpp"

namespace {

struct Mode {
  const char* algorithm;
  const char* average;
  const char* wire = "null";
  const char* key = nullptr;
  const char* value = nullptr;
};

constexpr Mode kModes[] = {
    {"ordered", "after"},
    {"ordered", "tokens"},
    {"hierarchical", "after"},
    {"native", "auto", "fp32"},
    {"native", "in_collective", "fp32"},
    {"native", "after", "bf16"},
    {"native", "auto", "bf16"},
    {"native", "before", "bf16", "prescale_gradients", "true"},
    {"native", "before", "fp16", "gradient_predivide_factor", "2"},
    {"ordered", "after", "null", "gradient_allreduce_op", "sum"},
};

/// A rank's gradient, as it is once rounded to the model's type.
std::vector<float> gradient_of(int rank, std::int64_t elements, zerort::DType type) {
  std::mt19937 random(rank);
  std::normal_distribution<float> normal;
  std::vector<float> values(elements);
  for (float& value : values) value = normal(random);
  std::vector<float> room(elements);
  const zerort::View rounded(room.data(), type, {elements});
  zerort::convert(values, rounded);
  zerort::convert(rounded, values);
  return values;
}

struct Outcome {
  std::vector<float> gradient;
  std::int64_t network_bytes;
  std::string chosen;
};

Outcome reduce(const zerort::World& world, zerort::Config config, const Mode& mode,
               const std::vector<float>& mine) {
  config.set("zerort.reduction.algorithm", mode.algorithm)
      .set("zerort.reduction.average", mode.average)
      .set("communication_data_type", mode.wire);
  if (mode.key != nullptr) config.set(mode.key, mode.value);
  zerort::Model model;
  zerort::Unit unit = model.add_unit("unit");
  const zerort::Parameter weight = unit.add("weight", {std::ssize(mine)});
  Outcome outcome{std::vector<float>(mine.size()), 0, ""};
  const auto note_choice = [&](zerort::LogLevel, std::string_view line) {
    if (line.find(", overlap") == std::string_view::npos) return;
    line = line.substr(0, line.find(", overlap"));
    outcome.chosen = line.substr(line.find("; ") + 2);
  };
  zerort::Engine engine(world, config, model, {.log = note_choice});

  zerort::Scope scope = engine.backward(unit);
  const std::int64_t before = world.network_bytes();
  zerort::Gradient loan = engine.gradient(weight, zerort::Fill::uninitialized);
  zerort::convert(mine, loan.view());
  engine.gradient_ready(std::move(loan));
  scope.close();
  zerort::StepOptions options;
  if (std::string_view(mode.average) == "tokens") options.tokens = 1;
  engine.finish_gradients(options);
  std::vector<std::int64_t> sent = {world.network_bytes() - before};
  world.all_reduce(sent);
  outcome.network_bytes = sent[0];
  engine.read(weight, zerort::Field::gradient, outcome.gradient);
  engine.discard();
  return outcome;
}

double relative_error(const std::vector<float>& values, const std::vector<double>& sum,
                      double divisor) {
  double errors = 0;
  double squares = 0;
  for (std::size_t i = 0; i < sum.size(); ++i) {
    errors += std::pow(values[i] * divisor - sum[i], 2);
    squares += std::pow(sum[i], 2);
  }
  return std::sqrt(errors / squares);
}

/// The type that a mode's gradients leave a rank in.
zerort::DType wire_of(const Mode& mode, const zerort::Config& config) {
  const std::string_view wire = mode.wire;
  if (wire == "null") return config.stage() >= 2 ? config.dtype() : zerort::DType::f32;
  if (wire == "fp32") return zerort::DType::f32;
  return wire == "bf16" ? zerort::DType::bf16 : zerort::DType::f16;
}

}  // namespace

int main(int argc, char** argv) {
  example::Program program("reductions", "Prints each reduction mode's error and bytes.");
  std::int64_t elements = 1 << 20;
  program.option("--elements", elements, "The gradient's size", 1);
  return program.run(argc, argv, [&](zerort::World& world, zerort::Config& config) {
    config.supply("optimizer.params.lr", "0")
        .set("train_batch_size", "null")
        .set("gradient_accumulation_steps", "1");
    if (config.dtype() == zerort::DType::f16) config.set("fp16.loss_scale", "1");
    std::vector<double> sum(elements);
    for (int rank = 0; rank < world.size(); ++rank) {
      const std::vector<float> terms = gradient_of(rank, elements, config.dtype());
      for (std::int64_t i = 0; i < elements; ++i) sum[i] += terms[i];
    }
    if (world.rank() == 0) {
      std::printf(
          "%d ranks. RMS error against float64, bytes an element as it leaves a rank,\n"
          "and bytes an element between hosts, over all ranks.\n"
          "%-13s %-14s %8s %6s %8s  %s\n",
          world.size(), "algorithm", "average", "error", "wire", "network", "chosen");
    }
    const std::vector<float> mine = gradient_of(world.rank(), elements, config.dtype());
    for (const Mode& mode : kModes) {
      const Outcome outcome = reduce(world, config, mode, mine);
      if (world.rank() != 0) continue;
      const bool summed = mode.value != nullptr && std::string_view(mode.value) == "sum";
      std::printf("%-13s %-14s %8.1e %6zu %8.2f  %s\n", mode.algorithm, mode.average,
                  relative_error(outcome.gradient, sum, summed ? 1 : world.size()),
                  size_of(wire_of(mode, config)),
                  static_cast<double>(outcome.network_bytes) / static_cast<double>(elements),
                  outcome.chosen.c_str());
    }
  });
}
