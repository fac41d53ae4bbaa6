#include <algorithm>
#include <random>

#include "gpt/model/transformer.hpp"
#include "tests/gpt/reference.hpp"
#include "tests/support/check.hpp"

namespace gpt::test {
namespace {

const Architecture kTiny{
    .vocabulary = 7, .positions = 5, .layers = 2, .heads = 2, .width = 6, .inner_width = 10};
// A token comes twice and another never, and the last position is unused.
const Batch kBatch{4, {1, 5, 1, 0, 6, 2, 3, 3}, {5, 1, 0, 4, 2, 3, 3, 6}};

/// Far from the usual start, where attention is flat and the norms' weights hide their uses.
/// Sixty-fourths are exact in every type.
void rough_values(const std::string& name, std::span<float> values) {
  std::seed_seq seed(name.begin(), name.end());
  std::mt19937 random(seed);
  for (float& value : values) value = static_cast<float>(random() % 129) / 64 - 1;
}

struct Derivatives {
  double loss = 0;
  std::map<std::string, std::vector<float>> gradients;
};

Derivatives differentiate(const zerort::Config& config) {
  Derivatives result;
  zerort::World::run_threads(config.tensor_parallel_size(), [&](zerort::World& world) {
    const auto network = make_transformer(world, config, kTiny, rough_values);
    Derivatives mine{network->backpropagate(kBatch, network->engine().loss_scale())};
    network->engine().finish_gradients();
    for (const zerort::TensorInfo& tensor : kTiny.tensors()) {
      mine.gradients[tensor.name].resize(tensor.shape.elements());
      network->read(tensor.name, zerort::Field::gradient, mine.gradients[tensor.name]);
    }
    if (world.rank() == 0) result = mine;
  });
  return result;
}

}  // namespace

TEST_CASE("the loss and every gradient match a float64 model and its finite differences") {
  const std::pair<const char*, double> settings_and_tolerances[] = {
      {R"("zero_optimization": {"stage": 0})", 2e-5},
      {R"("zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0})", 2e-5},
      {R"("tensor_parallel": {"autotp_size": 2, "tp_overlap_comm": true})", 2e-5},
      {R"("bf16": {"enabled": true})", 0x1p-8},
      {R"("fp16": {"enabled": true, "loss_scale": 64})", 0x1p-10}};
  Reference reference(kTiny, rough_values);
  std::map<std::string, std::vector<double>> slopes;
  for (const zerort::TensorInfo& tensor : kTiny.tensors()) {
    for (std::int64_t index = 0; index < tensor.shape.elements(); ++index) {
      slopes[tensor.name].push_back(reference.slope(kBatch, tensor.name, index));
    }
  }

  for (const auto& [setting, tolerance] : settings_and_tolerances) {
    const std::string common = R"({"train_batch_size": 2, "optimizer": {"type": "SGD"}, )";
    const Derivatives found = differentiate(zerort::Config::parse(common + setting + "}"));
    CAPTURE(setting);
    CHECK(found.loss == Approx(reference.loss(kBatch)).epsilon(1e-6));
    for (const auto& [name, expected] : slopes) {
      double largest = 0;
      double error = 0;
      for (std::size_t index = 0; index < expected.size(); ++index) {
        largest = std::max(largest, std::abs(expected[index]));
        error = std::max(std::abs(found.gradients.at(name)[index] - expected[index]), error);
      }
      CAPTURE(name);
      CHECK(error < tolerance * largest);
    }
  }
}

}  // namespace gpt::test
