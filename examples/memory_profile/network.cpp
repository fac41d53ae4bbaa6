#include "network.hpp"

#include <cmath>
#include <numeric>
#include <random>
#include <string>

namespace {

using Vector = std::vector<float>;

void fill_uniform(std::span<float> values, float bound, std::int64_t seed) {
  std::minstd_rand random(seed + 1);
  std::uniform_real_distribution<float> uniform(-bound, bound);
  for (float& value : values) value = uniform(random);
}

// The arithmetic is in FP32, a row at a time, so that all memory of any size is the engine's.

void read_row(const zerort::ConstView& matrix, std::size_t index, Vector& row) {
  const auto* start = static_cast<const std::byte*>(matrix.address());
  zerort::convert(
      {start + index * row.size() * size_of(matrix.type()), matrix.type(), {std::ssize(row)}}, row);
}

void write_row(const zerort::View& matrix, std::size_t index, const Vector& row) {
  auto* start = static_cast<std::byte*>(matrix.address());
  zerort::convert(
      row, {start + index * row.size() * size_of(matrix.type()), matrix.type(), {std::ssize(row)}});
}

Vector forward_layer(const zerort::ConstView& weight, const Vector& input) {
  Vector output = input;
  Vector row(input.size());
  for (std::size_t i = 0; i < input.size(); ++i) {
    read_row(weight, i, row);
    output[i] += std::tanh(std::transform_reduce(row.begin(), row.end(), input.begin(), 0.0F));
  }
  return output;
}

/// Writes the weight's gradient, and returns the input's.
Vector backward_layer(const zerort::ConstView& weight, const Vector& input, const Vector& output,
                      const Vector& d_output, const zerort::View& d_weight) {
  Vector d_input = d_output;
  Vector row(input.size());
  for (std::size_t i = 0; i < input.size(); ++i) {
    const float activation = output[i] - input[i];
    const float d_product = d_output[i] * (1 - activation * activation);
    read_row(weight, i, row);
    for (std::size_t j = 0; j < row.size(); ++j) {
      d_input[j] += d_product * row[j];
      row[j] = d_product * input[j];
    }
    write_row(d_weight, i, row);
  }
  return d_input;
}

}  // namespace

Network::Network(int layers, std::int64_t width) : width_(width) {
  for (int index = 0; index < layers; ++index) {
    const std::string name = "layer." + std::to_string(index);
    const auto init = [=](std::span<float> values) {
      fill_uniform(values, 0.5F / std::sqrt(static_cast<float>(width)), index);
    };
    zerort::Unit unit = model_.add_unit(name);
    layers_.push_back({unit, unit.add(name + ".weight", {width, width}, {.init = init})});
  }
}

void Network::run_micro_batch(zerort::Engine& engine) const {
  const std::optional<std::int64_t> micro_batch = engine.micro_batch();  // None on an idle rank.
  std::vector<Vector> states{Vector(width_)};
  fill_uniform(states.front(), 1, micro_batch.value_or(0));
  for (const Layer& layer : layers_) {
    const zerort::Scope scope = engine.forward(layer.unit);
    states.push_back(forward_layer(scope[layer.weight], states.back()));
  }

  Vector d_state(width_);  // Of half the mean squared error.
  const auto scale = static_cast<float>(engine.loss_scale() / static_cast<double>(width_));
  for (std::size_t i = 0; i < d_state.size(); ++i) {
    d_state[i] = scale * (states.back()[i] - states.front()[i]);
  }
  for (std::size_t index = layers_.size(); index-- > 0;) {
    const Layer& layer = layers_[index];
    const zerort::Scope scope = engine.backward(layer.unit);
    if (!micro_batch) continue;
    zerort::Gradient gradient = engine.gradient(layer.weight, zerort::Fill::uninitialized);
    d_state = backward_layer(scope[layer.weight], states[index], states[index + 1], d_state,
                             gradient.view());
    engine.gradient_ready(std::move(gradient));
  }
}
