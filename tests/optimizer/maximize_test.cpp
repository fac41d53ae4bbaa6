#include <algorithm>
#include <array>
#include <zerort/zerort.hpp>

#include "tests/support/check.hpp"

namespace zerort::test {
namespace {

using Triple = std::array<float, 3>;

/// The masters after three steps, whose gradients have the given sign.
Triple after_signed_steps(const Config& config, float sign) {
  Triple masters{};
  World::run_threads(1, [&](World& world) {
    Model model;
    Unit unit = model.add_unit("only");
    const auto ones = [](std::span<float> values) { std::ranges::fill(values, 1.0F); };
    const Parameter weight = unit.add("weight", {3}, {.init = ones});
    Engine engine(world, config, model, {.log = [](LogLevel, std::string_view) {}});
    for (const float size : {0.5F, 3.0F, -0.25F}) {
      Scope scope = engine.backward(unit);
      Gradient gradient = engine.gradient(weight);
      convert(std::vector{sign * size, -sign, sign * size * size}, gradient.view());
      engine.gradient_ready(std::move(gradient));
      scope.close();
      engine.step();
    }
    std::vector<float> values(masters.size());
    engine.read(weight, Field::master, values);
    std::ranges::copy(values, masters.begin());
  });
  return masters;
}

}  // namespace

// As in PyTorch, the sign changes before any decay joins the gradient.
TEST_CASE("to maximize is to minimize with the opposite gradient") {
  const char* type = GENERATE("Adam", "AdamW", "SGD", "Adagrad");
  CAPTURE(type);
  const Config down = Config::parse("optimizer: {params: {lr: 0.1, weight_decay: 0.1}}")
                          .set("optimizer.type", type);
  const Config up = Config(down).set("optimizer.params.maximize", "true");
  CHECK(after_signed_steps(up, 1) == after_signed_steps(down, -1));
  CHECK(after_signed_steps(up, 1) != after_signed_steps(down, 1));
}

}  // namespace zerort::test
