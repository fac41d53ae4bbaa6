#pragma once

#include <cmath>
#include <cstdint>

#include "base/blocks.hpp"
#include "base/settings.hpp"

namespace zerort {

/// What one update of one parameter depends on.
///
/// A rule says which settings it `serves`, and turns this into FP32 scalars, once and on the host.
/// Its `apply` is then the arithmetic for one element, where `V` is float or a vector of floats.
struct UpdateStep {
  /// With the group's rate and decay, and the schedule's betas.
  OptimizerSettings settings;
  /// The parameter's updates, counted from 1.
  std::int64_t count;

  /// What divides a moment that started at zero and decays by `beta`.
  double correction(double beta) const {
    return settings.bias_correction ? 1 - std::pow(beta, static_cast<double>(count)) : 1;
  }
};

/// A rule whose step depends on the whole tensor has `direction` in place of `apply`. Kernels store
/// its moments, put what it returns in the gradient sum, and leave master and weights alone.
template <class OneRule>
inline constexpr bool kFindsDirection =
    requires(const OneRule& rule, float value) { rule.direction(value, value, &value); };

/// A rule whose last moment is a sum of squares says so, and compact state then stores it as one.
template <class OneRule>
inline constexpr bool kKeepsSquares = requires { requires OneRule::kLastMomentIsSquares; };

/// -1, 0 or 1.
ZERORT_ARITHMETIC float sign_of(float value) {
  return (value > 0 ? 1.0F : 0.0F) - (value < 0 ? 1.0F : 0.0F);
}

}  // namespace zerort
