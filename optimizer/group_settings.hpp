#pragma once

#include "base/model_spec.hpp"
#include "base/settings.hpp"
#include "zerort/engine.hpp"

namespace zerort {

/// Throws InputError for a value that is out of range, or that the parameter's rule has no use for.
void check_group_settings(const GroupSettings& own, const ParameterSpec& parameter,
                          const OptimizerSettings& config);

/// Gives `settings` the values that `own` has.
void apply_group_settings(const GroupSettings& own, OptimizerSettings& settings);

}  // namespace zerort
