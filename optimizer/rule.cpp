#include "optimizer/rule.hpp"

#include "base/fail.hpp"

namespace zerort {

Rule rule_for(const UpdateStep& step) {
  switch (step.settings.type) {
    case OptimizerType::adam:
    case OptimizerType::adamw:
      return AdamRule(step);
    case OptimizerType::sgd:
      return step.settings.momentum == 0 ? Rule(SgdRule(step)) : Rule(MomentumRule(step));
    default:
      fail("optimizer.type must be Adam, AdamW or SGD in this build");
  }
}

int moments_of(const OptimizerSettings& settings) {
  return std::visit([](const auto& rule) { return rule.kMoments; }, rule_for({settings, 1}));
}

}  // namespace zerort
