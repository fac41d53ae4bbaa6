#include "gpt/model/attention.hpp"

#include <cmath>
#include <limits>
#include <utility>

#include "gpt/model/softmax.hpp"

namespace gpt {
namespace {

enum Part : std::uint8_t { kQuery, kKey, kValue, kParts };

/// A token attends to itself and to those before it.
void causal_softmax(Matrix& scores) {
  for (Eigen::Index row = 0; row < scores.rows(); ++row) {
    // Whole rows, masked, fill the vector units better than rows of every length would.
    auto future = scores.row(row).tail(scores.cols() - row - 1);
    future.setConstant(-std::numeric_limits<float>::infinity());
    softmax(scores.row(row));
    future.setZero();
  }
}

/// Turns the gradient of the probabilities into that of the scores.
void softmax_backward(const Matrix& probabilities, Matrix& gradient) {
  for (Eigen::Index row = 0; row < gradient.rows(); ++row) {
    const auto p = probabilities.row(row).array();
    auto d = gradient.row(row).array();
    d = p * (d - (p * d).sum());
  }
}

}  // namespace

Attention::Attention(Parameters& parameters, const std::string& name,
                     const Architecture& architecture)
    : to_qkv_(parameters.add_column_parallel(name + ".c_attn", architecture.width,
                                             kParts * architecture.width, kParts)),
      projection_(
          parameters.add_row_parallel(name + ".c_proj", architecture.width, architecture.width)),
      head_width_(architecture.width / architecture.heads),
      scale_(1 / std::sqrt(static_cast<float>(head_width_))) {}

Matrix Attention::forward(const Engine& engine, const Scope& scope, Matrix x, Eigen::Index length) {
  input_ = std::move(x);
  qkv_ = to_qkv_.forward(scope, input_);
  mixed_.resize(qkv_.rows(), qkv_.cols() / kParts);
  heads_.clear();
  for (Eigen::Index row = 0; row < mixed_.rows(); row += length) {
    for (Eigen::Index column = 0; column < mixed_.cols(); column += head_width_) {
      const auto part = [&](Part which) {
        return qkv_.block(row, which * mixed_.cols() + column, length, head_width_);
      };
      Matrix scores = scale_ * part(kQuery) * part(kKey).transpose();
      causal_softmax(scores);
      mixed_.block(row, column, length, head_width_).noalias() = scores * part(kValue);
      heads_.push_back({row, column, std::move(scores)});
    }
  }
  return projection_.forward(engine, scope, mixed_);
}

Matrix Attention::backward(Engine& engine, const Scope& scope, const Matrix& dy) const {
  const Matrix d_mixed = projection_.backward(engine, scope, mixed_, dy);
  Matrix d_qkv(qkv_.rows(), qkv_.cols());
  for (const Head& head : heads_) {
    const Eigen::Index length = head.probabilities.rows();
    const auto part = [&](auto& all, Part which) {
      return all.block(head.row, which * mixed_.cols() + head.column, length, head_width_);
    };
    const auto d_output = d_mixed.block(head.row, head.column, length, head_width_);
    part(d_qkv, kValue).noalias() = head.probabilities.transpose() * d_output;
    Matrix d_scores = scale_ * d_output * part(qkv_, kValue).transpose();
    softmax_backward(head.probabilities, d_scores);
    part(d_qkv, kQuery).noalias() = d_scores * part(qkv_, kKey);
    part(d_qkv, kKey).noalias() = d_scores.transpose() * part(qkv_, kQuery);
  }
  return to_qkv_.backward(engine, scope, input_, d_qkv);
}

}  // namespace gpt
