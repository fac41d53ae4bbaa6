#include "gpt/model/mlp.hpp"

#include <utility>

namespace gpt {
namespace {

// GPT-2's GELU is u · gate, where gate = (1 + tanh(a u + b u³)) / 2.
constexpr float kGeluA = 0.7978845608F;  // √(2/π)
constexpr float kGeluB = 0.044715F * kGeluA;

}  // namespace

Mlp::Mlp(Parameters& parameters, const std::string& name, const Architecture& architecture)
    : expansion_(parameters.add_column_parallel(name + ".c_fc", architecture.width,
                                                architecture.inner_width)),
      projection_(parameters.add_row_parallel(name + ".c_proj", architecture.inner_width,
                                              architecture.width)) {}

Matrix Mlp::forward(const Engine& engine, const Scope& scope, Matrix x) {
  input_ = std::move(x);
  inner_ = expansion_.forward(scope, input_);
  const auto u = inner_.array();
  gate_ = 0.5F + 0.5F * (u * (kGeluA + kGeluB * u.square())).tanh();
  activated_ = u * gate_.array();
  return projection_.forward(engine, scope, activated_);
}

Matrix Mlp::backward(Engine& engine, const Scope& scope, const Matrix& dy) const {
  Matrix d_inner = projection_.backward(engine, scope, activated_, dy);
  const auto u = inner_.array();
  const auto gate = gate_.array();
  d_inner.array() *= gate + u * 2 * gate * (1 - gate) * (kGeluA + 3 * kGeluB * u.square());
  return expansion_.backward(engine, scope, input_, d_inner);
}

}  // namespace gpt
