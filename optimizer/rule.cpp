#include "optimizer/rule.hpp"

#include "base/fail.hpp"
#include "optimizer/orthogonalizer.hpp"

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

Offload offload_of(const Settings& settings, Medium sums) {
  const bool on_cpu = settings.device == DeviceKind::cpu;
  const auto medium = [&](Medium asked) {
    return on_cpu && asked == Medium::host ? Medium::device : asked;
  };
  const ZeroSettings& zero = settings.zero;
  return {.optimizer = medium(zero.offload_optimizer),
          .weights = medium(zero.offload_param),
          .sums = sums,
          .host_updates = !on_cpu && zero.offload_optimizer != Medium::device,
          .optimizer_path = zero.optimizer_path,
          .weights_path = zero.param_path};
}

}  // namespace

Rule rule_for(const UpdateStep& step) { return first_rule_serving(step); }

OptimizerType optimizer_for(const ParameterSpec& parameter, OptimizerType chosen) {
  return chosen == OptimizerType::muon && !muon_takes(parameter) ? OptimizerType::adamw : chosen;
}

StateOptions state_options(const Settings& settings, bool on_one_cpu_host, Medium sums) {
  const auto moments_of = [&settings](OptimizerType type) {
    UpdateStep step{settings.optimizer, 1};
    step.settings.type = type;
    return std::visit(
        []<class OneRule>(const OneRule&) {
          return Moments{OneRule::kMoments, kKeepsSquares<OneRule>};
        },
        rule_for(step));
  };
  const OptimizerType chosen = settings.optimizer.type;
  return {.moments = chosen == OptimizerType::muon ? AdamRule::kMoments : moments_of(chosen).count,
          .moments_of =
              [=](const ParameterSpec& spec) { return moments_of(optimizer_for(spec, chosen)); },
          .compact = settings.state == StateKind::compact,
          .on_one_cpu_host = on_one_cpu_host,
          .offload = offload_of(settings, sums)};
}

}  // namespace zerort
