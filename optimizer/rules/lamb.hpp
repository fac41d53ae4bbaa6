#pragma once

#include <algorithm>

#include "optimizer/rules/step.hpp"

namespace zerort {

struct LambRule {
  static constexpr int kMoments = 2;
  static constexpr bool kLastMomentIsSquares = true;
  static bool serves(const OptimizerSettings& settings) {
    return settings.type == OptimizerType::lamb;
  }

  explicit LambRule(const UpdateStep& step)
      : decay(static_cast<float>(step.settings.weight_decay)),
        eps(static_cast<float>(step.settings.eps)),
        beta1(static_cast<float>(step.settings.beta1)),
        beta2(static_cast<float>(step.settings.beta2)),
        rest1(static_cast<float>(1 - step.settings.beta1)),
        rest2(static_cast<float>(1 - step.settings.beta2)) {}

  template <class V>
  ZERORT_ARITHMETIC V direction(const V& weight, const V& gradient, V* moments) const {
    using std::sqrt;
    V& m = moments[0];
    V& v = moments[1];
    m = beta1 * m + rest1 * gradient;
    v = beta2 * v + rest2 * gradient * gradient;
    return m / (sqrt(v) + eps) + decay * weight;
  }

  /// The multiple of the rate by which a tensor moves along its direction.
  static double step_scale(const UpdateStep& step, double weight_norm, double direction_norm) {
    const OptimizerSettings& lamb = step.settings;
    const double trust =
        weight_norm > 0 && direction_norm > 0
            ? std::clamp(weight_norm / direction_norm, lamb.min_coeff, lamb.max_coeff)
            : 1;
    return trust * std::sqrt(step.correction(lamb.beta2)) / step.correction(lamb.beta1);
  }

  float decay, eps;
  float beta1, beta2, rest1, rest2;
};

}  // namespace zerort
