// Passes that decode and encode masters, for what works on them as plain floats. Those lie where a
// rule's gradient sums would.
#pragma once

#include "optimizer/rules/step.hpp"

namespace zerort {

struct ReadMasterRule {
  static constexpr int kMoments = 0;
  static bool serves(const OptimizerSettings& /*settings*/) { return false; }

  explicit ReadMasterRule(const UpdateStep& /*step*/ = {}) {}

  template <class V>
  ZERORT_ARITHMETIC V direction(const V& weight, const V& /*gradient*/, V* /*moments*/) const {
    return weight;
  }
};

struct WriteMasterRule {
  static constexpr int kMoments = 0;
  static bool serves(const OptimizerSettings& /*settings*/) { return false; }

  explicit WriteMasterRule(const UpdateStep& /*step*/ = {}) {}

  template <class V>
  ZERORT_ARITHMETIC void apply(V& weight, const V& gradient, V* /*moments*/) const {
    weight = gradient;
  }
};

}  // namespace zerort
