// Rank-local parameters: every rank has an expert of its own, beside a trunk that all share.
// zerort launch -n 3 experts --config configs/zero2.json
//
// A rank's data is y = (common + offset of that rank) * x, and the model is (trunk + expert) * x,
// element by element. The trunk alone could fit no rank.
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>
#include <zerort/zerort.hpp>

#include "common/program.hpp"

namespace {

constexpr std::int64_t kWidth = 4096;

std::vector<float> normal_values(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(kWidth);
  for (float& value : values) value = normal(random);
  return values;
}

std::vector<float> widened(const zerort::ConstView& weights) {
  std::vector<float> values(kWidth);
  zerort::convert(weights, values);
  return values;
}

class Trainer {
 public:
  Trainer(const zerort::World& world, const zerort::Config& config)
      : unit_(model_.add_unit("layer")),
        trunk_(unit_.add("trunk", {kWidth})),
        // It is never sent anywhere, but it is accumulated, clipped and updated with the rest.
        expert_(unit_.add("expert." + std::to_string(world.rank()), {kWidth},
                          {.placement = zerort::Placement::rank_local})),
        engine_(world, config, model_),
        target_(normal_values(0)) {
    const std::vector<float> offset = normal_values(world.rank() + 1);
    for (std::int64_t i = 0; i < kWidth; ++i) target_[i] += offset[i] / 2;
  }

  /// Returns the loss. `squares` gets the sum of the squares of the expert's gradient.
  double backward(double& squares) {
    const zerort::Scope scope = engine_.backward(unit_);
    const std::vector<float> trunk = widened(scope[trunk_]);
    const std::vector<float> expert = widened(scope[expert_]);
    const std::vector<float> x = normal_values(1000 + *engine_.micro_batch());
    std::vector<float> gradient(kWidth);
    double loss = 0;
    for (std::int64_t i = 0; i < kWidth; ++i) {
      const float error = (trunk[i] + expert[i] - target_[i]) * x[i];
      loss += error * error / kWidth;
      gradient[i] = 2 * error * x[i] * static_cast<float>(engine_.loss_scale()) / kWidth;
    }
    for (const zerort::Parameter parameter : {expert_, trunk_}) {
      zerort::Gradient loan = engine_.gradient(parameter, zerort::Fill::uninitialized);
      zerort::convert(gradient, loan.view());
      // The norm's kernel by itself: one pass over the BF16 buffer, in FP64, with no copy.
      if (parameter == expert_) squares = zerort::sum_of_squares(loan.view());
      engine_.gradient_ready(std::move(loan));
    }
    return loss;
  }

  /// Returns the engine's norm, and the same worked out by hand: the trunk's squares once, and the
  /// experts' summed over ranks.
  std::pair<double, double> step(const zerort::World& world, double expert_squares) {
    const double norm = *engine_.finish_gradients();
    std::vector<float> trunk(kWidth);
    engine_.read(trunk_, zerort::Field::gradient, trunk);
    std::vector<double> experts = {expert_squares};
    world.all_reduce(experts);
    // Like the trunk's, an expert's gradient is divided by all the micro-batches of the step.
    const double divisor = world.size() * engine_.loss_scale();
    engine_.apply();
    return {norm, std::sqrt(zerort::sum_of_squares(trunk) + experts[0] / (divisor * divisor))};
  }

 private:
  zerort::Model model_;
  zerort::Unit unit_;
  zerort::Parameter trunk_;
  zerort::Parameter expert_;
  zerort::Engine engine_;
  std::vector<float> target_;
};

}  // namespace

int main(int argc, char** argv) {
  example::Program program("experts", "Trains a shared trunk, and an expert on every rank.");
  int steps = 200;
  program.option("--steps", steps, "Optimizer steps");
  return program.run(argc, argv, [&](zerort::World& world, zerort::Config& config) {
    config.supply("optimizer.params.lr", "0.03")
        .set("train_batch_size", "null")
        .set("gradient_accumulation_steps", "1");
    Trainer trainer(world, config);
    for (int step = 1; step <= steps; ++step) {
      double expert_squares = 0;
      const double loss = trainer.backward(expert_squares);
      const auto [norm, by_hand] = trainer.step(world, expert_squares);
      if (world.rank() != 0 || (step != 1 && step % 40 != 0)) continue;
      std::printf("step %3d  loss %.5f  norm %.6f  by hand %.6f\n", step, loss, norm, by_hand);
    }
  });
}
