#pragma once

#include "gpt/model/parameters.hpp"

namespace gpt {

/// Two linear layers with a GELU between. Each rank of a tensor group has its share of the middle.
class Mlp {
 public:
  Mlp(Parameters& parameters, const std::string& name, const Architecture& architecture);

  Matrix forward(const Engine& engine, const Scope& scope, Matrix x);
  Matrix backward(Engine& engine, const Scope& scope, const Matrix& dy) const;

 private:
  zerort::eigen::ColumnParallelLinear expansion_;
  zerort::eigen::RowParallelLinear projection_;
  Matrix input_;
  Matrix inner_;
  Matrix gate_;
  Matrix activated_;
};

}  // namespace gpt
