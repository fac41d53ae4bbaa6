#pragma once

#include "optimizer/rules/step.hpp"

namespace zerort {

/// Muon's direction for a matrix, which optimizer/orthogonalizer.cpp then works on.
struct MuonRule {
  static constexpr int kMoments = 1;
  static bool serves(const OptimizerSettings& settings) {
    return settings.type == OptimizerType::muon;
  }

  explicit MuonRule(const UpdateStep& step)
      : momentum(static_cast<float>(step.settings.momentum)),
        rest(static_cast<float>(1 - step.settings.momentum)) {}

  template <class V>
  ZERORT_ARITHMETIC V direction(const V& /*weight*/, const V& gradient, V* moments) const {
    V& m = moments[0];
    m = momentum * m + rest * gradient;
    return rest * gradient + momentum * m;
  }

  float momentum, rest;
};

}  // namespace zerort
