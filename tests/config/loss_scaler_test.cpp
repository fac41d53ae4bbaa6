#include "optimizer/loss_scaler.hpp"

#include <vector>

#include "tests/support/check.hpp"

namespace zerort::test {
namespace {

/// The scale after each step, of which those marked 'x' overflow.
std::vector<double> scales_after(LossScaler& scaler, std::string_view steps) {
  std::vector<double> scales;
  for (const char step : steps) {
    scaler.update(step == 'x');
    scales.push_back(scaler.scale());
  }
  return scales;
}

using Scales = std::vector<double>;

}  // namespace

TEST_CASE("overflowing at the lowest loss scale is an error") {
  LossScaler scaler({.initial_scale_power = 2}, true);
  CHECK(scales_after(scaler, "xxx") == Scales{4, 2, 1});
  const LossScaler::State before = scaler.state();
  CHECK_HAS(error_of([&] { scaler.update(true); }), "fp16.min_loss_scale");
  CHECK(scaler.state() == before);
}

TEST_CASE("a window of clean steps doubles the loss scale and refills the hysteresis") {
  LossScaler scaler({.initial_scale_power = 3, .loss_scale_window = 3}, true);
  CHECK(scales_after(scaler, "x..x...xx") == Scales{8, 8, 8, 4, 4, 4, 8, 8, 4});
}

TEST_CASE("with consecutive hysteresis only overflows in a row lower the loss scale") {
  LossScaler scaler({.initial_scale_power = 3, .consecutive_hysteresis = true}, true);
  CHECK(scales_after(scaler, "x.x.xx") == Scales{8, 8, 8, 8, 8, 4});
}

TEST_CASE("a fixed or disabled loss scale never moves") {
  LossScaler fixed({.loss_scale = 1024, .loss_scale_window = 1}, true);
  CHECK(scales_after(fixed, "xxx.") == Scales(4, 1024));
  LossScaler disabled({}, false);
  disabled.restore(fixed.state());
  CHECK(scales_after(disabled, "xxx.") == Scales(4, 1));
}

TEST_CASE("the loss scale stays finite in FP32") {
  LossScaler scaler({.initial_scale_power = 126, .loss_scale_window = 1}, true);
  CHECK(scales_after(scaler, "..") == Scales(2, 0x1p127));
}

TEST_CASE("a restored loss scaler goes on as the saved one does") {
  const LossScaleSettings settings{.loss_scale_window = 3};
  LossScaler saved(settings, true);
  scales_after(saved, "...x.");
  LossScaler restored(settings, true);
  restored.restore(saved.state());
  CHECK(scales_after(restored, "..x.x...") == scales_after(saved, "..x.x..."));
}

}  // namespace zerort::test
