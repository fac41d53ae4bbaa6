// The gradients that 8-bit state finds hard, against float64.
#include <cmath>
#include <functional>
#include <random>
#include <sstream>

#include "tests/optimizer/reference.hpp"
#include "tests/support/check.hpp"
#include "zerort/zerort.hpp"

namespace zerort::test {
namespace {

struct Course {
  static constexpr int kElements = 512;

  Recipe recipe = {.type = "AdamW", .lr = 1e-3};
  int steps = 300;
  float start = 0.03125;
  /// The size of an element's gradient in a step. Its values have a mean of half their spread.
  std::function<double(int element, int step)> size = [](int, int) { return 1; };

  struct Ends {
    Doubles compact;
    Doubles exact;
  };

  /// How far each element has moved.
  Ends run() const {
    Config config = Config::parse(R"({"bf16": {"enabled": true}, "gradient_clipping": 0,
        "zerort": {"state": "compact"}})")
                        .set("optimizer.type", recipe.type);
    const auto text = [](double value) { return (std::ostringstream() << value).str(); };
    config.set("optimizer.params.lr", text(recipe.lr));
    config.set("optimizer.params.betas", "[0.9, " + text(recipe.beta2) + "]");
    if (recipe.type == "AdamW") config.set("optimizer.params.eps", text(recipe.eps));
    Model model;
    const auto init = [&](std::span<float> values) { std::ranges::fill(values, start); };
    const Parameter parameter = model.add_unit("unit").add("w", {kElements}, {.init = init});
    Engine engine(World::from_environment(), config, model,
                  {.log = [](LogLevel, std::string_view) {}});

    ReferenceTensor reference{Doubles(kElements, start)};
    std::mt19937 random(1);
    std::normal_distribution<double> normal(0.5);
    for (int step = 0; step < steps; ++step) {
      Gradient loan = engine.gradient(parameter);
      Doubles gradient(kElements);
      for (int i = 0; BFloat16 & value : loan.view().as<BFloat16>()) {
        value = BFloat16(static_cast<float>(normal(random) * size(i, step)));
        gradient[i++] = static_cast<float>(value);
      }
      engine.gradient_ready(std::move(loan));
      engine.step();
      reference.update(recipe, gradient);
    }
    std::vector<float> master(kElements);
    engine.read(parameter, Field::master, master);
    Ends ends{{master.begin(), master.end()}, reference.p};
    for (Doubles* moved : {&ends.compact, &ends.exact}) {
      for (double& value : *moved) value -= start;
    }
    return ends;
  }

  /// Over all elements, and for the worst one, as a part of the usual distance.
  std::pair<double, double> errors() const {
    auto [errors, exact] = run();
    double worst = 0;
    for (int i = 0; i < kElements; ++i) worst = std::max(worst, std::abs(errors[i] -= exact[i]));
    return {norm_of(errors) / norm_of(exact), worst * std::sqrt(kElements) / norm_of(exact)};
  }
};

void check_within(const Course& course, double overall, double worst) {
  const auto errors = course.errors();
  CHECK(errors.first < overall);
  CHECK(errors.second < worst);
}

}  // namespace

TEST_CASE("compact state follows float64 on ordinary gradients") { check_within({}, 0.015, 0.05); }

TEST_CASE("compact state follows float64 on gradients near 1e-12") {
  Course course{.size = [](int, int) { return 1e-12; }};
  course.recipe.eps = 1e-15;
  check_within(course, 0.015, 0.05);
}

TEST_CASE("one huge gradient does not stop or fling the others of its block") {
  const bool once = GENERATE(false, true);
  const auto size = [=](int element, int step) {
    return element % 256 == 5 && (!once || step == 20) ? 1e3 : 1e-3;
  };
  check_within({.size = size}, 0.12, 0.4);
}

TEST_CASE("with no second moment, one huge gradient still leaves the others their momentum") {
  const double huge = GENERATE(10, 1e3, 1e6);
  CAPTURE(huge);
  check_within({.recipe = {.type = "Lion", .lr = 1e-3, .beta2 = 0.99},
                .size = [=](int element, int) { return element % 256 == 5 ? huge : 1; }},
               0.04, 0.25);
}

TEST_CASE("compact state follows float64 in rows that are seldom touched") {
  // Rows of 24, so that blocks have both kinds.
  const auto size = [](int element, int step) {
    return element / 24 % 3 == 0 || step % 100 == element / 24 ? 1 : 0;
  };
  check_within({.size = size}, 0.06, 0.35);
}

TEST_CASE("updates far below a BF16 step add up in a compact master") {
  // A step of BF16 is 2^-8 here, and one of the master 2^-16, which is some 35 updates.
  Course course{.steps = 2000, .start = 1};
  course.recipe.lr = 1e-6;
  check_within(course, 0.08, 0.3);
}

TEST_CASE("a rate of zero leaves compact masters as they are") {
  Course course{.steps = 600, .start = 1 + 0x3p-8};  // Halfway between two weights.
  course.recipe.lr = 0;
  CHECK(course.run().compact == Doubles(Course::kElements, 0x1p-23));
}

}  // namespace zerort::test
