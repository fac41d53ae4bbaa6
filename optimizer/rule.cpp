#include "optimizer/rule.hpp"

#include "base/fail.hpp"

namespace zerort {
namespace {

template <std::size_t Index = 0>
Rule first_rule_serving(const UpdateStep& step) {
  if constexpr (Index == std::variant_size_v<Rule>) {
    fail("no update rule serves this optimizer.type");
  } else {
    using Candidate = std::variant_alternative_t<Index, Rule>;
    if (Candidate::serves(step.settings)) return Candidate(step);
    return first_rule_serving<Index + 1>(step);
  }
}

}  // namespace

Rule rule_for(const UpdateStep& step) { return first_rule_serving(step); }

int moments_of(const OptimizerSettings& settings) {
  // Muon leaves some parameters to AdamW, and all have the same stores.
  if (settings.type == OptimizerType::muon) return AdamRule::kMoments;
  return std::visit([](const auto& rule) { return rule.kMoments; }, rule_for({settings, 1}));
}

}  // namespace zerort
