#include "optimizer/group_settings.hpp"

#include <cmath>

#include "base/fail.hpp"
#include "optimizer/rule.hpp"

namespace zerort {
namespace {

bool has_momentum(OptimizerType type) {
  return type == OptimizerType::sgd || type == OptimizerType::muon;
}

}  // namespace

void check_group_settings(const GroupSettings& own, const ParameterSpec& parameter,
                          const OptimizerSettings& config) {
  using enum OptimizerType;
  ParameterSpec trainable = parameter;
  trainable.options.frozen = false;
  const OptimizerType type = optimizer_for(trainable, config.type);
  const auto check = [&](std::string_view name, std::optional<double> value, double limit,
                         bool used) {
    if (!value) return;
    if (std::isnan(*value) || *value < 0 || *value >= limit) {
      fail("a group's {} is {}; it must be {}", name, *value,
           std::isinf(limit) ? "a finite number, 0 or more" : "at least 0, and below 1");
    }
    if (!used)
      fail("a group sets {}, which the rule that updates '{}' does not have", name, parameter.name);
  };
  check("lr", own.lr, INFINITY, true);
  check("weight_decay", own.weight_decay, INFINITY, true);
  // SGD keeps no velocity unless the config gives it a momentum.
  check("beta1", own.beta1, 1, type != adagrad && (type != sgd || config.momentum != 0));
  check("beta2", own.beta2, 1, type != adagrad && !has_momentum(type));
  check("epsilon", own.epsilon, INFINITY, type != lion && !has_momentum(type));
}

void apply_group_settings(const GroupSettings& own, OptimizerSettings& settings) {
  double& beta1 = has_momentum(settings.type) ? settings.momentum : settings.beta1;
  settings.lr = own.lr.value_or(settings.lr);
  settings.weight_decay = own.weight_decay.value_or(settings.weight_decay);
  beta1 = own.beta1.value_or(beta1);
  settings.beta2 = own.beta2.value_or(settings.beta2);
  settings.eps = own.epsilon.value_or(settings.eps);
}

}  // namespace zerort
