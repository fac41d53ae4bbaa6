#pragma once

#include "optimizer/rules/step.hpp"

namespace zerort {

/// Adam and AdamW. They differ only in whether the decay joins the gradient or the step.
struct AdamRule {
  static constexpr int kMoments = 2;
  static constexpr bool kLastMomentIsSquares = true;
  static bool serves(const OptimizerSettings& settings) {
    return settings.type == OptimizerType::adam || settings.type == OptimizerType::adamw;
  }

  explicit AdamRule(const UpdateStep& step) {
    const OptimizerSettings& adam = step.settings;
    const bool decoupled = adam.type != OptimizerType::adam || adam.adam_w_mode;
    gradient_decay = static_cast<float>(decoupled ? 0 : adam.weight_decay);
    step_decay = static_cast<float>(decoupled ? adam.lr * adam.weight_decay : 0);
    beta1 = static_cast<float>(adam.beta1);
    beta2 = static_cast<float>(adam.beta2);
    rest1 = static_cast<float>(1 - adam.beta1);
    rest2 = static_cast<float>(1 - adam.beta2);
    step_size = static_cast<float>(adam.lr / step.correction(adam.beta1));
    root_correction = static_cast<float>(1 / std::sqrt(step.correction(adam.beta2)));
    eps = static_cast<float>(adam.eps);
  }

  template <class V>
  ZERORT_ARITHMETIC void apply(V& weight, const V& gradient, V* moments) const {
    using std::sqrt;
    V& m = moments[0];
    V& v = moments[1];
    const V g = gradient + gradient_decay * weight;
    m = beta1 * m + rest1 * g;
    v = beta2 * v + rest2 * g * g;
    weight = weight - (step_size * m / (sqrt(v) * root_correction + eps) + step_decay * weight);
  }

  float gradient_decay, step_decay;
  float beta1, beta2, rest1, rest2;
  float step_size, root_correction, eps;
};

}  // namespace zerort
