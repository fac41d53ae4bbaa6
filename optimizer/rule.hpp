#pragma once

#include <variant>

#include "memory/state/layout.hpp"
#include "optimizer/rules/adagrad.hpp"
#include "optimizer/rules/adam.hpp"
#include "optimizer/rules/lamb.hpp"
#include "optimizer/rules/lion.hpp"
#include "optimizer/rules/masters.hpp"
#include "optimizer/rules/muon.hpp"
#include "optimizer/rules/sgd.hpp"

namespace zerort {

/// Every element-wise pass. The CPU and CUDA loops are made for each member of this list.
using Rule = std::variant<AdamRule, SgdRule, MomentumRule, AdagradRule, LionRule, LambRule,
                          MuonRule, ReadMasterRule, WriteMasterRule>;

Rule rule_for(const UpdateStep& step);
inline bool finds_direction(const Rule& rule) {
  return std::visit([]<class OneRule>(const OneRule&) { return kFindsDirection<OneRule>; }, rule);
}
inline int moments_used_by(const Rule& rule) {
  return std::visit([]<class OneRule>(const OneRule&) { return OneRule::kMoments; }, rule);
}
/// Muon leaves some parameters to AdamW.
OptimizerType optimizer_for(const ParameterSpec& parameter, OptimizerType chosen);
/// They refer to `settings`.
StateOptions state_options(const Settings& settings, bool on_one_cpu_host, Medium sums);

}  // namespace zerort
