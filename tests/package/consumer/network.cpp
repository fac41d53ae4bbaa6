// Trains a 4-8-1 network in buffers of its own, and fails unless the weights are those of one
// process that trains on the combined batch in FP64.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <zerort/zerort.hpp>

namespace {

constexpr int kInputs = 4;
constexpr int kHidden = 8;
constexpr int kSteps = 20;
constexpr int kBatch = 8;
constexpr double kRate = 0.1;

template <class T>
struct Tensors {
  std::array<T, kHidden * kInputs> hidden{};
  std::array<T, kHidden> output{};
};

template <class T>
Tensors<T> initial_weights() {
  Tensors<T> weights;
  for (int i = 0; i < kHidden * kInputs; ++i) weights.hidden[i] = 0.5F * std::sin(1.F + T(i));
  for (int i = 0; i < kHidden; ++i) weights.output[i] = 0.5F * std::cos(T(i));
  return weights;
}

/// Of half the mean squared error over `count` samples from `first` on.
template <class T>
Tensors<T> gradients(const T* hidden, const T* output, std::int64_t first, std::int64_t count) {
  Tensors<T> sum;
  for (std::int64_t sample = first; sample < first + count; ++sample) {
    std::array<T, kInputs> x{};
    for (int i = 0; i < kInputs; ++i) x[i] = std::sin(T(sample * (i + 1) + i));
    std::array<T, kHidden> h{};
    T error = -(x[0] * x[1] + x[2]);
    for (int j = 0; j < kHidden; ++j) {
      for (int i = 0; i < kInputs; ++i) h[j] += hidden[j * kInputs + i] * x[i];
      h[j] = std::tanh(h[j]);
      error += output[j] * h[j];
    }
    error /= T(count);
    for (int j = 0; j < kHidden; ++j) {
      sum.output[j] += error * h[j];
      const T inner = error * output[j] * (1 - h[j] * h[j]);
      for (int i = 0; i < kInputs; ++i) sum.hidden[j * kInputs + i] += inner * x[i];
    }
  }
  return sum;
}

Tensors<double> train_alone() {
  Tensors<double> w = initial_weights<double>();
  for (int step = 0; step < kSteps; ++step) {
    const Tensors<double> g = gradients(w.hidden.data(), w.output.data(), step * kBatch, kBatch);
    for (int i = 0; i < kHidden * kInputs; ++i) w.hidden[i] -= kRate * g.hidden[i];
    for (int i = 0; i < kHidden; ++i) w.output[i] -= kRate * g.output[i];
  }
  return w;
}

Tensors<float> train_sharded(const zerort::World& world, const zerort::Config& config) {
  Tensors<float> w = initial_weights<float>();
  const auto copy_of = [](const auto& values) {
    return [&values](std::span<float> to) { std::copy(values.begin(), values.end(), to.begin()); };
  };
  zerort::Model model;
  zerort::Unit unit = model.add_unit("network");
  const auto hidden = unit.add("hidden", {kHidden, kInputs}, {.init = copy_of(w.hidden)});
  const auto output = unit.add("output", {kHidden}, {.init = copy_of(w.output)});
  zerort::Engine engine(world, config, model);

  const std::int64_t size = engine.micro_batch_size();
  while (engine.progress().steps < kSteps) {
    zerort::Scope scope = engine.backward(unit);
    const Tensors<float> g =
        gradients(scope[hidden].as<float>().data(), scope[output].as<float>().data(),
                  engine.micro_batch().value() * size, size);
    engine.gradient_ready(output, g.output, {});
    engine.gradient_ready(hidden, g.hidden, {});
    scope.close();
    engine.step();
  }
  engine.read(hidden, zerort::Field::master, w.hidden);
  engine.read(output, zerort::Field::master, w.output);
  return w;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const auto world = zerort::World::from_environment();
    const Tensors<float> found =
        train_sharded(world, zerort::Config::load(argc > 1 ? argv[1] : ""));
    const Tensors<double> expected = train_alone();
    bool right = world.size() == 2;
    double largest = 0;
    const auto compare = [&](const auto& ours, const auto& theirs) {
      for (std::size_t i = 0; i < ours.size(); ++i) {
        const double gap = std::abs(ours[i] - theirs[i]);
        right = right && gap < 1e-6;
        largest = std::max(largest, gap);
      }
    };
    compare(found.hidden, expected.hidden);
    compare(found.output, expected.output);
    std::printf("rank %d of %d: within %.1e\n", world.rank(), world.size(), largest);
    return right ? 0 : 1;
  } catch (const zerort::Error& error) {
    std::fprintf(stderr, "network: %s\n", error.what());
    return 1;
  }
}
