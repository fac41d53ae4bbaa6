#pragma once

#include "optimizer/rules/step.hpp"

namespace zerort {

struct SgdRule {
  static constexpr int kMoments = 0;
  static bool serves(const OptimizerSettings& settings) {
    return settings.type == OptimizerType::sgd && settings.momentum == 0;
  }

  explicit SgdRule(const UpdateStep& step)
      : lr(static_cast<float>(step.settings.lr)),
        decay(static_cast<float>(step.settings.weight_decay)) {}

  template <class V>
  ZERORT_ARITHMETIC void apply(V& weight, const V& gradient, V* /*moments*/) const {
    weight = weight - lr * (gradient + decay * weight);
  }

  float lr, decay;
};

/// SGD with momentum, as torch.optim.SGD has it: the first gradient is not dampened.
struct MomentumRule {
  static constexpr int kMoments = 1;
  static bool serves(const OptimizerSettings& settings) {
    return settings.type == OptimizerType::sgd && settings.momentum != 0;
  }

  explicit MomentumRule(const UpdateStep& step)
      : sgd(step),
        momentum(static_cast<float>(step.settings.momentum)),
        intake(static_cast<float>(step.count == 1 ? 1 : 1 - step.settings.dampening)),
        nesterov(step.settings.nesterov) {}

  template <class V>
  ZERORT_ARITHMETIC void apply(V& weight, const V& gradient, V* moments) const {
    V& velocity = moments[0];
    const V g = gradient + sgd.decay * weight;
    velocity = momentum * velocity + intake * g;
    weight = weight - sgd.lr * (nesterov ? g + momentum * velocity : velocity);
  }

  SgdRule sgd;
  float momentum, intake;
  bool nesterov;
};

}  // namespace zerort
