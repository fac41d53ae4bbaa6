#include "gpt/model/layer_norm.hpp"

#include <cmath>

namespace gpt {

LayerNorm::LayerNorm(Parameters& parameters, const std::string& name,
                     const Architecture& architecture)
    : weight_(parameters.add(name + ".weight", {architecture.width})),
      bias_(parameters.add(name + ".bias", {architecture.width})),
      epsilon_(static_cast<float>(architecture.epsilon)) {}

Matrix LayerNorm::forward(const Scope& scope, const Matrix& x) {
  const Weights weight(scope[weight_]);
  const Weights bias(scope[bias_]);
  normalized_ = x;
  inverse_deviations_.resize(x.rows());
  Matrix y(x.rows(), x.cols());
  for (Eigen::Index row = 0; row < x.rows(); ++row) {
    auto normalized = normalized_.row(row).array();
    normalized -= normalized.mean();
    inverse_deviations_[row] = 1 / std::sqrt(normalized.square().mean() + epsilon_);
    normalized *= inverse_deviations_[row];
    y.row(row) = normalized * weight.flat().array() + bias.flat().array();
  }
  return y;
}

Matrix LayerNorm::backward(Engine& engine, const Scope& scope, const Matrix& dy) const {
  const Weights weight(scope[weight_]);
  Loan d_bias(engine, bias_);
  Loan d_weight(engine, weight_);
  Matrix dx(dy.rows(), dy.cols());
  for (Eigen::Index row = 0; row < dy.rows(); ++row) {
    const auto normalized = normalized_.row(row).array();
    d_bias.flat() += dy.row(row);
    d_weight.flat().array() += dy.row(row).array() * normalized;

    // Shifting or stretching a row changes nothing, so those two directions are taken out.
    auto d = dx.row(row).array();
    d = dy.row(row).array() * weight.flat().array();
    d = (d - d.mean() - normalized * (d * normalized).mean()) * inverse_deviations_[row];
  }
  d_bias.ready();
  d_weight.ready();
  return dx;
}

}  // namespace gpt
