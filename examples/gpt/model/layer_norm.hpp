#pragma once

#include "gpt/model/parameters.hpp"

namespace gpt {

/// Gives each row a mean of 0 and a variance of 1, then scales and shifts each column.
class LayerNorm {
 public:
  LayerNorm(Parameters& parameters, const std::string& name, const Architecture& architecture);

  Matrix forward(const Scope& scope, const Matrix& x);
  Matrix backward(Engine& engine, const Scope& scope, const Matrix& dy) const;

 private:
  zerort::Parameter weight_;
  zerort::Parameter bias_;
  float epsilon_;
  Matrix normalized_;
  Eigen::VectorXf inverse_deviations_;
};

}  // namespace gpt
