#pragma once

#include "optimizer/rules/step.hpp"

namespace zerort {

struct AdagradRule {
  static constexpr int kMoments = 1;
  static constexpr bool kLastMomentIsSquares = true;
  static bool serves(const OptimizerSettings& settings) {
    return settings.type == OptimizerType::adagrad;
  }

  explicit AdagradRule(const UpdateStep& step)
      : lr(static_cast<float>(step.settings.lr)),
        decay(static_cast<float>(step.settings.weight_decay)),
        eps(static_cast<float>(step.settings.eps)) {}

  template <class V>
  ZERORT_ARITHMETIC void apply(V& weight, const V& gradient, V* moments) const {
    using std::sqrt;
    V& squares = moments[0];
    const V g = gradient + decay * weight;
    squares = squares + g * g;
    weight = weight - lr * g / (sqrt(squares) + eps);
  }

  float lr, decay, eps;
};

}  // namespace zerort
