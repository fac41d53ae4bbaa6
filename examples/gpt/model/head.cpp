#include "gpt/model/head.hpp"

#include "gpt/model/softmax.hpp"

namespace gpt {

Head::Head(Parameters& parameters, const Architecture& architecture, zerort::Parameter token_table)
    : unit_(parameters.begin_unit("head")),
      norm_(parameters, "transformer.ln_f", architecture),
      token_table_(token_table) {
  unit_.tie("lm_head.weight", token_table);
}

Matrix Head::forward(const Scope& scope, const Matrix& x) {
  normalized_ = norm_.forward(scope, x);
  return normalized_ * Weights(scope[token_table_]).matrix().transpose();
}

Matrix Head::backward(Engine& engine, const Scope& scope, const Matrix& d_logits,
                      Loan& d_table) const {
  d_table.matrix().noalias() = d_logits.transpose() * normalized_;
  const Matrix d_normalized = d_logits * Weights(scope[token_table_]).matrix();
  return norm_.backward(engine, scope, d_normalized);
}

double cross_entropy(Matrix& logits, std::span<const Token> targets, float scale) {
  double loss = 0;
  for (Eigen::Index row = 0; row < logits.rows(); ++row) {
    loss -= logits(row, targets[row]);
    loss += softmax(logits.row(row));
    logits(row, targets[row]) -= 1;
    logits.row(row) *= scale;
  }
  return loss;
}

}  // namespace gpt
