#pragma once

#include "gpt/model/attention.hpp"
#include "gpt/model/layer_norm.hpp"
#include "gpt/model/mlp.hpp"

namespace gpt {

/// A transformer block, and the unit in which stage 3 gathers its weights.
class Block {
 public:
  Block(Parameters& parameters, const std::string& name, const Architecture& architecture)
      : unit_(parameters.begin_unit(name)),
        attention_norm_(parameters, name + ".ln_1", architecture),
        attention_(parameters, name + ".attn", architecture),
        mlp_norm_(parameters, name + ".ln_2", architecture),
        mlp_(parameters, name + ".mlp", architecture) {}

  const zerort::Unit& unit() const { return unit_; }

  /// Adds to the residual stream.
  void forward(const Engine& engine, const Scope& scope, Matrix& x, Eigen::Index length) {
    x += attention_.forward(engine, scope, attention_norm_.forward(scope, x), length);
    x += mlp_.forward(engine, scope, mlp_norm_.forward(scope, x));
  }

  /// Adds to the residual stream's gradient.
  void backward(Engine& engine, const Scope& scope, Matrix& dx) const {
    dx += mlp_norm_.backward(engine, scope, mlp_.backward(engine, scope, dx));
    dx += attention_norm_.backward(engine, scope, attention_.backward(engine, scope, dx));
  }

 private:
  zerort::Unit unit_;
  LayerNorm attention_norm_;
  Attention attention_;
  LayerNorm mlp_norm_;
  Mlp mlp_;
};

}  // namespace gpt
