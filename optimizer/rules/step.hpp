#pragma once

#include <cmath>
#include <cstdint>

#include "base/blocks.hpp"
#include "base/settings.hpp"

namespace zerort {

/// What one update of one parameter depends on.
///
/// A rule turns this into FP32 scalars, once and on the host. Its `apply` is then the arithmetic
/// for one element, where `V` is float or a vector of floats.
struct UpdateStep {
  /// With the group's rate and decay, and the schedule's betas.
  OptimizerSettings settings;
  /// The parameter's updates, counted from 1.
  std::int64_t count;
};

}  // namespace zerort
