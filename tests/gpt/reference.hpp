// GPT-2's loss in float64 and plain loops, sharing no code with the model under test.
#pragma once

#include <cmath>
#include <map>
#include <numbers>
#include <string>
#include <vector>

#include "common/lm/corpus.hpp"
#include "gpt/training/architecture.hpp"

namespace gpt::test {

class Reference {
 public:
  using Vector = std::vector<double>;

  Reference(const Architecture& architecture, const Initializer& initializer)
      : architecture_(architecture) {
    for (const zerort::TensorInfo& tensor : architecture.tensors()) {
      std::vector<float> values(tensor.shape.elements());
      initializer(tensor.name, values);
      weights_[tensor.name].assign(values.begin(), values.end());
    }
  }

  /// Summed over the tokens.
  double loss(const Batch& batch) const {
    double sum = 0;
    std::vector<std::vector<Vector>> seen;  // Each layer's queries, keys and values so far.
    for (std::size_t at = 0; at < batch.inputs.size(); ++at) {
      if (at % batch.length == 0) seen.assign(architecture_.layers, {});
      const Vector logits = next_logits(batch.inputs[at], seen);
      double total = 0;
      for (const double logit : logits) total += std::exp(logit);
      sum += std::log(total) - logits[batch.targets[at]];
    }
    return sum;
  }

  /// The loss's derivative by one weight, as a central difference.
  double slope(const Batch& batch, const std::string& name, std::size_t index) {
    constexpr double kStep = 1e-5;
    double& weight = weights_.at(name)[index];
    const double original = weight;
    weight = original + kStep;
    const double above = loss(batch);
    weight = original - kStep;
    const double below = loss(batch);
    weight = original;
    return (above - below) / (2 * kStep);
  }

 private:
  const Vector& tensor(const std::string& name) const { return weights_.at("transformer." + name); }

  Vector next_logits(Token token, std::vector<std::vector<Vector>>& seen) const {
    const std::size_t width = architecture_.width;
    const Vector& table = tensor("wte.weight");
    Vector x(&table[token * width], &table[token * width] + width);
    add(x, &tensor("wpe.weight")[seen[0].size() * width]);
    for (std::size_t layer = 0; layer < seen.size(); ++layer) {
      const std::string block = "h." + std::to_string(layer);
      seen[layer].push_back(linear(block + ".attn.c_attn", norm(block + ".ln_1", x)));
      add(x, linear(block + ".attn.c_proj", attend(seen[layer])).data());
      Vector inner = linear(block + ".mlp.c_fc", norm(block + ".ln_2", x));
      for (double& u : inner) {
        u *= (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (u + 0.044715 * u * u * u))) / 2;
      }
      add(x, linear(block + ".mlp.c_proj", inner).data());
    }
    x = norm("ln_f", x);
    Vector logits(architecture_.vocabulary);
    for (std::size_t i = 0; i < table.size(); ++i) logits[i / width] += table[i] * x[i % width];
    return logits;
  }

  /// What the last token takes from itself and those before it.
  Vector attend(const std::vector<Vector>& qkv) const {
    const std::size_t width = architecture_.width;
    const std::size_t span = width / architecture_.heads;
    Vector mixed(width);
    for (std::size_t head = 0; head < width; head += span) {
      double total = 0;
      for (const Vector& other : qkv) {
        double score = 0;
        for (std::size_t i = head; i < head + span; ++i) score += qkv.back()[i] * other[width + i];
        const double share = std::exp(score / std::sqrt(span));
        for (std::size_t i = head; i < head + span; ++i) mixed[i] += share * other[2 * width + i];
        total += share;
      }
      for (std::size_t i = head; i < head + span; ++i) mixed[i] /= total;
    }
    return mixed;
  }

  Vector linear(const std::string& name, const Vector& x) const {
    const double* weight = tensor(name + ".weight").data();
    Vector y = tensor(name + ".bias");
    for (const double input : x) {
      for (double& output : y) output += input * *weight++;
    }
    return y;
  }

  Vector norm(const std::string& name, Vector x) const {
    const auto count = static_cast<double>(x.size());
    double mean = 0;
    double variance = 0;
    for (const double value : x) mean += value / count;
    for (const double value : x) variance += (value - mean) * (value - mean) / count;
    const double* weight = tensor(name + ".weight").data();
    for (double& value : x) {
      value = (value - mean) / std::sqrt(variance + architecture_.epsilon) * *weight++;
    }
    add(x, tensor(name + ".bias").data());
    return x;
  }

  static void add(Vector& x, const double* other) {
    for (double& value : x) value += *other++;
  }

  Architecture architecture_;
  std::map<std::string, Vector> weights_;
};

}  // namespace gpt::test
