#include "optimizer/loss_scaler.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/fail.hpp"

namespace zerort {

LossScaler::LossScaler(const LossScaleSettings& settings, bool enabled)
    : settings_(settings), dynamic_(enabled && settings.loss_scale == 0) {
  state_.hysteresis = settings.hysteresis;
  if (!enabled) return;
  state_.scale = dynamic_ ? std::ldexp(1.0, settings.initial_scale_power) : settings.loss_scale;
}

void LossScaler::update(bool overflow) {
  if (!dynamic_) return;
  if (overflow) {
    if (state_.hysteresis > 1) {
      --state_.hysteresis;
    } else if (state_.scale > settings_.min_loss_scale) {
      state_.scale = std::max(state_.scale / 2, settings_.min_loss_scale);
    } else {
      fail<Error>(
          "the gradients are not finite at loss scale {}, and fp16.min_loss_scale is {}: the model "
          "has diverged, or needs bf16",
          state_.scale, settings_.min_loss_scale);
    }
    state_.clean_steps = 0;
    return;
  }
  if (settings_.consecutive_hysteresis) state_.hysteresis = settings_.hysteresis;
  if (++state_.clean_steps < settings_.loss_scale_window) return;
  state_.clean_steps = 0;
  state_.hysteresis = settings_.hysteresis;
  // Zero gradients never overflow, and the caller multiplies by the scale in FP32.
  if (state_.scale * 2 <= std::numeric_limits<float>::max()) state_.scale *= 2;
}

void LossScaler::restore(const State& state) {
  if (!dynamic_) return;
  if (!std::isfinite(state.scale) || state.scale <= 0) {
    fail("the saved loss scale is {}; it must be a positive number", state.scale);
  }
  state_ = state;
}

}  // namespace zerort
