#pragma once

#include <Eigen/Core>
#include <cmath>

namespace gpt {

/// Turns logits into probabilities, and returns the logarithm of the sum of their exponentials.
inline double softmax(Eigen::Ref<Eigen::RowVectorXf> logits) {
  // e^-50 is lost in the sum anyway, and anything smaller breeds subnormals, which are slow.
  constexpr float kFloor = -50;
  const float largest = logits.maxCoeff();
  logits = (logits.array() - largest).max(kFloor).exp();
  const float sum = logits.sum();
  logits *= 1 / sum;
  return static_cast<double>(largest) + std::log(sum);
}

}  // namespace gpt
