#pragma once

#include <vector>

#include "gpt/model/parameters.hpp"

namespace gpt {

/// Causal self-attention. Each rank of a tensor group computes its share of the heads.
class Attention {
 public:
  Attention(Parameters& parameters, const std::string& name, const Architecture& architecture);

  /// `x` has a row for each token, in sequences of `length`.
  Matrix forward(const Engine& engine, const Scope& scope, Matrix x, Eigen::Index length);
  Matrix backward(Engine& engine, const Scope& scope, const Matrix& dy) const;

 private:
  /// One head's work on one sequence.
  struct Head {
    Eigen::Index row = 0;
    Eigen::Index column = 0;
    Matrix probabilities;  ///< Of each token attending to each other.
  };

  zerort::eigen::ColumnParallelLinear to_qkv_;
  zerort::eigen::RowParallelLinear projection_;
  Eigen::Index head_width_;
  float scale_;
  Matrix input_;
  Matrix qkv_;  // Queries, keys and values, side by side.
  std::vector<Head> heads_;
  Matrix mixed_;
};

}  // namespace gpt
