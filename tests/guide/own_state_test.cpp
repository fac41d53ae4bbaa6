// The recipes of docs/changing-state.md, as they are printed.
#include <algorithm>
#include <cmath>
#include <zerort/zerort.hpp>

#include "guide/moving_average.hpp"
#include "guide/rmsprop.hpp"
#include "tests/support/check.hpp"

namespace zerort::test {

TEST_CASE("the manual's RMSprop and moving average follow their formulas") {
  std::vector<float> master(1000);
  std::vector<float> average(1000);
  std::vector<float> new_average(1000);
  World::run_threads(2, [&](World& world) {
    Model model;
    const Parameter weight = model.add_unit("unit").add("weight", {1000});
    const Config config = Config::parse(R"({"bf16": {"enabled": true}, "gradient_clipping": 0,
        "optimizer": {"type": "SGD", "params": {"lr": 0.01}}, "zero_optimization": {"stage": 2}})");
    Engine engine(world, config, model, {.log = [](LogLevel, std::string_view) {}});
    const std::size_t ema = engine.add_state("ema");
    const std::size_t squares = engine.add_state("squares");
    for (const float gradient : {1.0F, -4.0F, 2.0F}) {
      Gradient loan = engine.gradient(weight);
      std::ranges::fill(loan.view().as<BFloat16>(), BFloat16(gradient));
      engine.gradient_ready(std::move(loan));
      step_with_rmsprop(engine, squares);
      update_average(engine, ema, 0.9F);
    }
    const auto read_into = [&](std::vector<float>& result) {
      std::vector<float> values(1000);
      engine.read(weight, Field::master, values);
      if (world.rank() == 0) result = values;
    };
    with_average(engine, ema, [&] { read_into(average); });
    read_into(master);
    with_average(engine, engine.add_state("new"), [&] { read_into(new_average); });
  });
  double weight = 0;
  double squares = 0;
  std::optional<double> mean;
  for (const double gradient : {1.0, -4.0, 2.0}) {
    squares = 0.99 * squares + 0.01 * gradient * gradient;
    weight -= 0.01 * gradient / (std::sqrt(squares) + 1e-8);
    mean = 0.9 * mean.value_or(weight) + 0.1 * weight;
  }
  CHECK_THAT(master, Catch::Matchers::Approx(std::vector(1000, static_cast<float>(weight))));
  CHECK(new_average == master);
  CHECK_THAT(average, Catch::Matchers::Approx(std::vector(1000, static_cast<float>(mean.value()))));
}

}  // namespace zerort::test
