#pragma once

#include <variant>

#include "optimizer/rules/adam.hpp"
#include "optimizer/rules/sgd.hpp"

namespace zerort {

/// Every element-wise update. The CPU and CUDA loops are made for each member of this list.
using Rule = std::variant<AdamRule, SgdRule, MomentumRule>;
inline constexpr int kMostMoments = 2;

Rule rule_for(const UpdateStep& step);
/// The FP32 tensors that the optimizer keeps beside each master.
int moments_of(const OptimizerSettings& settings);

}  // namespace zerort
