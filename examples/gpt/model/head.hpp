#pragma once

#include <span>

#include "common/lm/corpus.hpp"
#include "gpt/model/layer_norm.hpp"

namespace gpt {

/// The last unit: a norm, then logits from the embeddings' own token table.
class Head {
 public:
  Head(Parameters& parameters, const Architecture& architecture, zerort::Parameter token_table);

  const zerort::Unit& unit() const { return unit_; }

  /// Returns the logits.
  Matrix forward(const Scope& scope, const Matrix& x);
  /// Writes the table's first use into `d_table`, and leaves its hook to the embeddings.
  Matrix backward(Engine& engine, const Scope& scope, const Matrix& d_logits, Loan& d_table) const;

 private:
  zerort::Unit unit_;
  LayerNorm norm_;
  zerort::Parameter token_table_;
  Matrix normalized_;
};

/// Returns the loss, summed over the rows, and turns `logits` into the gradient of `scale` times
/// it.
double cross_entropy(Matrix& logits, std::span<const Token> targets, float scale);

}  // namespace gpt
