// Loss scaling, schedules and the step's log, as a loop sees them.
#include <algorithm>
#include <cmath>
#include <limits>

#include "tests/optimizer/reference.hpp"
#include "tests/support/check.hpp"
#include "zerort/zerort.hpp"

namespace zerort::test {
namespace {

constexpr int kLoopRanks = 2;

/// An engine with one parameter, which starts at zero.
class Loop {
 public:
  Loop(const World& world, int stage, std::string_view config, std::int64_t elements)
      : weights_(elements),
        parameter_(model_.add_unit("unit").add("w", {elements})),
        engine(world, Config::parse(config).set("zero_optimization.stage", std::to_string(stage)),
               model_, {.log = [this](LogLevel, std::string_view line) {
                 if (line.starts_with("step ")) lines.emplace_back(line);
               }}) {}

  /// Gives `gradient`, times the loss scale, in every micro-batch of a step.
  StepResult step(const Doubles& gradient) {
    StepResult result;
    while (!result.boundary) {
      std::vector<float> scaled(gradient.begin(), gradient.end());
      for (float& value : scaled) value *= static_cast<float>(engine.loss_scale());
      Gradient loan = engine.gradient(parameter_);
      convert(scaled, loan.view());
      engine.gradient_ready(std::move(loan));
      result = engine.step();
    }
    return result;
  }

  Doubles master() {
    engine.read(parameter_, Field::master, weights_);
    return {weights_.begin(), weights_.end()};
  }

  std::vector<std::string> lines;

 private:
  std::vector<float> weights_;
  Model model_;
  Parameter parameter_;

 public:
  Engine engine;
};

/// What a rank saw.
struct Seen {
  Doubles scales;
  Doubles master;
  std::vector<StepResult> results;
  std::vector<std::string> lines;
  std::string error;
};

/// A step for each gradient. `gradient_of(step, rank)` counts steps from 0.
template <class GradientOf>
std::vector<Seen> run_loop(int stage, std::string_view config, int steps,
                           const GradientOf& gradient_of) {
  std::vector<Seen> seen(kLoopRanks);
  World::run_threads(kLoopRanks, [&](World& world) {
    Seen& mine = seen[world.rank()];
    Loop loop(world, stage, config, std::ssize(gradient_of(0, 0)));
    mine.error = error_of([&] {
      for (int step = 0; step < steps; ++step) {
        mine.results.push_back(loop.step(gradient_of(step, world.rank())));
        mine.scales.push_back(loop.engine.loss_scale());
      }
    });
    mine.master = loop.master();
    mine.lines = loop.lines;
  });
  return seen;
}

auto always(const Doubles& gradient) {
  return [gradient](int, int) { return gradient; };
}

/// About 1e-6, where FP16 has few digits unless it is scaled. In two steps, one element is huge.
Doubles small_gradient(int step, int rank) {
  Doubles gradient(600);
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    gradient[i] =
        std::ldexp(static_cast<double>((i * 7 + step * 13 + rank * 29) % 101) - 50.5, -26);
  }
  if (rank == 1 && (step == 3 || step == 4)) gradient[5] = 1e3;
  return gradient;
}

}  // namespace

TEST_CASE("FP16 training follows float64, under a static and a dynamic loss scale") {
  const int stage = GENERATE(0, 1, 2, 3);
  const bool dynamic = GENERATE(false, true);
  CAPTURE(stage, dynamic);
  const std::string config =
      std::string(R"({"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-6}},
                      "gradient_accumulation_steps": 2, "fp16": {"enabled": true, )") +
      (dynamic ? R"("initial_scale_power": 12, "loss_scale_window": 2}})"
               : R"("loss_scale": 4096}})");
  constexpr int kSteps = 9;

  ReferenceTensor reference{Doubles(600)};
  for (const int step : {0, 1, 2, 5, 6, 7, 8}) {
    Doubles mean = small_gradient(step, 0);
    const Doubles other = small_gradient(step, 1);
    for (std::size_t i = 0; i < mean.size(); ++i) mean[i] = (mean[i] + other[i]) / 2;
    reference.update({.type = "AdamW", .lr = 0.01, .eps = 1e-6}, mean);
  }
  // The first overflow spends the hysteresis, and the second halves the scale.
  const Doubles scales = dynamic ? Doubles{4096, 8192, 8192, 8192, 4096, 4096, 8192, 8192, 16384}
                                 : Doubles(kSteps, 4096);

  for (const Seen& seen : run_loop(stage, config, kSteps, small_gradient)) {
    CHECK(seen.scales == scales);
    for (const StepResult& result : seen.results) {
      CHECK(result.skipped == (result.step == 4 || result.step == 5));
    }
    Doubles difference = seen.master;
    for (std::size_t i = 0; i < difference.size(); ++i) difference[i] -= reference.p[i];
    CHECK(norm_of(difference) < 1e-5 * norm_of(reference.p));
  }
}

TEST_CASE("clipping sees the unscaled gradient under FP16") {
  const auto config = R"({"fp16": {"enabled": true, "loss_scale": 1024}, "gradient_clipping": 0.5,
                          "optimizer": {"type": "SGD", "params": {"lr": 1}}})";
  for (const Seen& seen : run_loop(GENERATE(0, 1, 2, 3), config, 1, always({3, 4}))) {
    CHECK(seen.results.at(0).grad_norm == 5);
    CHECK(seen.results.at(0).clip_factor == Approx(0.1));
    CHECK(seen.master[0] == Approx(-0.3));
    CHECK(seen.master[1] == Approx(-0.4));
  }
}

TEST_CASE("an overflow at the lowest loss scale is an error on every rank") {
  const auto config = R"({"fp16": {"enabled": true, "initial_scale_power": 2, "hysteresis": 2,
                                   "min_loss_scale": 1}})";
  const auto infinite = always({std::numeric_limits<double>::infinity()});
  for (const Seen& seen : run_loop(GENERATE(0, 1, 2, 3), config, 5, infinite)) {
    CHECK(seen.scales == Doubles{4, 2, 1});
    CHECK_HAS(seen.error, "fp16.min_loss_scale");
    CHECK(seen.master == Doubles{0});
  }
}

TEST_CASE("the first updates keep to the warm-up") {
  const int stage = GENERATE(0, 1, 2, 3);
  const bool linear = GENERATE(false, true);
  const std::string config =
      std::string(R"({"optimizer": {"type": "SGD", "params": {"lr": 1e-3}}, "gradient_clipping": 0,
                      "gradient_accumulation_steps": 3, "scheduler": {"type": "WarmupLR", "params":
                      {"warmup_min_lr": 0, "warmup_max_lr": 1e-4, "warmup_num_steps": 4)") +
      (linear ? R"(, "warmup_type": "linear"}}})" : "}}}");
  const Doubles moves = linear ? Doubles{0, 0, 2.5e-5, 5e-5, 7.5e-5, 1e-4}
                               : Doubles{0, 0, 5e-5, 7.925e-5, 1e-4, 1e-4};

  double expected = 0;
  for (int steps = 1; steps <= std::ssize(moves); ++steps) {
    expected -= moves[steps - 1];
    const Seen seen = run_loop(stage, config, steps, always({1}))[1];
    CHECK(seen.results.back().lr == Approx(moves[steps - 1]).epsilon(1e-4));
    CHECK(seen.master[0] == Approx(expected).epsilon(1e-4));
  }
}

TEST_CASE("a warm-up with no peak of its own rises to the optimizer's rate") {
  const auto config = R"({"optimizer": {"type": "SGD", "params": {"lr": 1e-5}},
                          "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 2}}})";
  const Seen seen = run_loop(2, config, 6, always({1}))[0];
  CHECK(std::ranges::max(seen.results, {}, &StepResult::lr).lr == 1e-5);
}

TEST_CASE("steps_per_print logs every so many steps, on the first rank") {
  const auto config = R"({"steps_per_print": 2, "fp16": {"enabled": true, "loss_scale": 8},
                          "optimizer": {"type": "SGD", "params": {"lr": 0.25}}})";
  const std::vector<Seen> seen = run_loop(2, config, 5, [](int step, int) {
    return Doubles{3, step == 2 ? std::numeric_limits<double>::infinity() : 4};
  });
  CHECK(seen[0].lines ==
        std::vector<std::string>{"step 2: lr 0.25, gradient norm 5, 0 skipped, loss scale 8",
                                 "step 4: lr 0.25, gradient norm 5, 1 skipped, loss scale 8"});
  CHECK(seen[1].lines.empty());
  CHECK(run_loop(2, "{}", 3, always({1}))[0].lines.empty());
}

TEST_CASE("wall_clock_breakdown logs the time of each phase") {
  const Seen seen = run_loop(3, R"({"wall_clock_breakdown": true})", 3, always({1}))[0];
  REQUIRE(seen.lines.size() == 3);
  for (const char* phase : {"gather ", "reduce ", "norm ", "update ", "waiting "}) {
    CHECK_HAS(seen.lines[2].substr(seen.lines[2].find(';')), phase);
  }
}

}  // namespace zerort::test
