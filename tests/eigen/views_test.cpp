#include <vector>
#include <zerort/eigen.hpp>

#include "tests/support/check.hpp"

namespace zerort::eigen {

// Either would be read in the wrong order, with no error.
static_assert(!std::is_convertible_v<Eigen::MatrixXf&, ConstView>);
static_assert(!std::is_convertible_v<Eigen::Block<Eigen::MatrixXf>, ConstView>);

TEST_CASE("a view maps as a row-major matrix over its own memory") {
  std::vector<float> values{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  map<float>(View(values.data(), DType::f32, {3, 4}))(1, 2) = -1;
  CHECK(values[6] == -1);
  CHECK(map<float>(ConstView(values.data(), DType::f32, {2, 3, 2})).cols() == 6);
  CHECK(map<float>(ConstView(values)).rows() == 1);
  CHECK(map<float>(ConstView(values.data(), DType::f32, {0, 4})).cols() == 4);
  CHECK(Weights(values).matrix().data() == values.data());
}

TEST_CASE("16-bit views map as Eigen's types, and widen as weights") {
  const std::vector<BFloat16> brain{BFloat16(1.5F), BFloat16(-3.0F)};
  const std::vector<Float16> half{Float16(1.5F), Float16(-3.0F)};
  CHECK(static_cast<float>(map<Eigen::bfloat16>(ConstView(brain))(0, 1)) == -3);
  CHECK(static_cast<float>(map<Eigen::half>(ConstView(half))(0, 1)) == -3);
  CHECK((Weights(brain).flat() == Eigen::RowVector2f(1.5F, -3)));
  CHECK((Weights(half).flat() == Eigen::RowVector2f(1.5F, -3)));
  CHECK_HAS(test::error_of<InputError>([&] { map<float>(ConstView(brain)); }),
            "a view of bf16 on cpu was accessed as fp32");
}

TEST_CASE("a loan sums in FP32, and rounds once") {
  std::vector<float> gradient(4);
  World::run_threads(1, [&](World& world) {
    Model model;
    const Parameter weight = model.add_unit("unit").add("weight", {2, 2});
    Engine engine(world, Config::parse(R"({"train_batch_size": 1, "bf16": {"enabled": true},
                                           "optimizer": {"type": "SGD"}})"),
                  model);
    Loan loan(engine, weight);
    for (int use = 0; use < 512; ++use) loan.matrix()(1, 0) += 1;  // BF16 would stick at 256.
    loan.matrix()(1, 1) = 259;
    loan.ready();
    engine.finish_gradients();
    engine.read(weight, Field::gradient, gradient);
  });
  CHECK(gradient == std::vector<float>{0, 0, 512, 260});
}

}  // namespace zerort::eigen
