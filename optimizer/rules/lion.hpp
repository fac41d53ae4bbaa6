#pragma once

#include "optimizer/rules/step.hpp"

namespace zerort {

struct LionRule {
  static constexpr int kMoments = 1;
  static bool serves(const OptimizerSettings& settings) {
    return settings.type == OptimizerType::lion;
  }

  explicit LionRule(const UpdateStep& step)
      : lr(static_cast<float>(step.settings.lr)),
        decay(static_cast<float>(step.settings.weight_decay)),
        beta1(static_cast<float>(step.settings.beta1)),
        beta2(static_cast<float>(step.settings.beta2)),
        rest1(static_cast<float>(1 - step.settings.beta1)),
        rest2(static_cast<float>(1 - step.settings.beta2)) {}

  template <class V>
  ZERORT_ARITHMETIC void apply(V& weight, const V& gradient, V* moments) const {
    V& m = moments[0];
    weight = weight - lr * (sign_of(beta1 * m + rest1 * gradient) + decay * weight);
    m = beta2 * m + rest2 * gradient;
  }

  float lr, decay;
  float beta1, beta2, rest1, rest2;
};

}  // namespace zerort
