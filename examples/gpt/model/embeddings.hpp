#pragma once

#include <span>

#include "common/lm/corpus.hpp"
#include "gpt/model/parameters.hpp"

namespace gpt {

/// The first unit: a token's vector plus its position's.
class Embeddings {
 public:
  Embeddings(Parameters& parameters, const Architecture& architecture);

  const zerort::Unit& unit() const { return unit_; }
  zerort::Parameter token_table() const { return token_table_; }

  /// A row for each token. The tokens are in sequences of `length`.
  Matrix forward(const Scope& scope, std::span<const Token> tokens, Eigen::Index length) const;
  /// Adds the table's second use to `d_table`, which holds the head's, and fires its hook.
  void backward(Engine& engine, const Batch& batch, const Matrix& dx, Loan d_table) const;

 private:
  zerort::Unit unit_;
  zerort::Parameter token_table_;
  zerort::Parameter position_table_;
  Eigen::Index width_;
};

}  // namespace gpt
