// Linear layers, y = x W + b, with W [inputs, outputs] shared out among a tensor group.
//
// A column-parallel layer feeds a row-parallel one with no traffic in between, so the pair costs
// one all-reduce in each direction. In a group of one, both are plain linear layers. The arithmetic
// is FP32, whatever the parameters' type.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "zerort/eigen/sharded_parameter.hpp"
#include "zerort/eigen/views.hpp"

namespace zerort::eigen {

/// Describes the whole layer, whose parameters are NAME.weight and NAME.bias.
struct LinearOptions {
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  ParameterOptions weight;
  ParameterOptions bias;
};

/// What the two kinds of layer have in common.
class Linear {
 public:
  const ShardedParameter& weight() const { return weight_; }
  const ShardedParameter& bias() const { return bias_; }

 protected:
  explicit Linear(std::pair<ShardedParameter, ShardedParameter> parameters)
      : weight_(parameters.first), bias_(parameters.second) {}

  Matrix multiply(const Scope& scope, const MatrixRef& x) const {
    const Weights weight(scope[weight_.parameter()]);
    expect_columns("input", x, weight.matrix().rows());
    return x * weight.matrix();
  }

  void add_bias(const Scope& scope, Matrix& y) const {
    y.rowwise() += Weights(scope[bias_.parameter()]).flat();
  }

  Matrix input_gradient(const Scope& scope, const MatrixRef& x, const MatrixRef& dy) const {
    const Weights weight(scope[weight_.parameter()]);
    expect_columns("input", x, weight.matrix().rows());
    expect_columns("output gradient", dy, weight.matrix().cols());
    if (x.rows() != dy.rows()) {
      throw InputError("a linear layer's input has " + std::to_string(x.rows()) +
                       " rows, but its output gradient has " + std::to_string(dy.rows()));
    }
    return dy * weight.matrix().transpose();
  }

  /// The bias goes first: in the reverse order of declaration, each is released at once.
  void give_gradients(Engine& engine, const MatrixRef& x, const MatrixRef& dy) const {
    if (!bias_.frozen()) {
      Loan bias(engine, bias_.parameter(), Fill::uninitialized);
      bias.flat() = dy.colwise().sum();
      bias.ready();
    }
    if (!weight_.frozen()) {
      Loan weight(engine, weight_.parameter(), Fill::uninitialized);
      weight.matrix().noalias() = x.transpose() * dy;
      weight.ready();
    }
  }

 private:
  static void expect_columns(const char* what, const MatrixRef& matrix, Eigen::Index columns) {
    if (matrix.cols() == columns) return;
    throw InputError(std::string("a linear layer's ") + what + " has " +
                     std::to_string(matrix.cols()) + " columns; on this rank it must have " +
                     std::to_string(columns));
  }

  ShardedParameter weight_;
  ShardedParameter bias_;
};

/// Takes the whole input, and gives this rank's columns of the output.
class ColumnParallelLinear : public Linear {
 public:
  /// Local. The outputs may be several equal `parts` side by side, such as queries, keys and
  /// values. Each part is then split by itself, as the last extent of [inputs, parts, columns].
  ColumnParallelLinear(Unit& unit, const std::string& name, TensorRank rank, LinearOptions options,
                       int parts = 1)
      : Linear(declare(unit, name, rank, std::move(options), parts)), overlap_(rank.overlap) {}

  /// Local.
  Matrix forward(const Scope& scope, const MatrixRef& x) const {
    Matrix y = multiply(scope, x);
    add_bias(scope, y);
    return y;
  }

  /// Collective in the tensor group. Fires the layer's hooks, and returns the gradient of `x`.
  Matrix backward(Engine& engine, const Scope& scope, const MatrixRef& x,
                  const MatrixRef& dy) const {
    Matrix dx = input_gradient(scope, x, dy);
    const World& group = engine.tensor_group();
    std::optional<Request> sum;
    if (group.size() > 1 && overlap_) sum = group.all_reduce_async(view(dx));
    if (group.size() > 1 && !overlap_) group.all_reduce(view(dx));
    give_gradients(engine, x, dy);
    if (sum) sum->wait();
    return dx;
  }

 private:
  static std::pair<ShardedParameter, ShardedParameter> declare(Unit& unit, const std::string& name,
                                                               TensorRank rank,
                                                               LinearOptions options, int parts) {
    if (parts < 1 || options.outputs % parts != 0) {
      throw InputError(name + " has " + std::to_string(options.outputs) +
                       " outputs, which do not make " + std::to_string(parts) + " equal parts");
    }
    Shape weight{options.inputs, options.outputs};
    Shape bias{options.outputs};
    if (parts > 1 && rank.size > 1) {
      weight = {options.inputs, parts, options.outputs / parts};
      // With two dimensions, Muon would take it for a matrix. With three, it refuses it by name.
      bias = {1, parts, options.outputs / parts};
    }
    options.weight.split_dimension = static_cast<int>(weight.extents().size()) - 1;
    options.bias.split_dimension = static_cast<int>(bias.extents().size()) - 1;
    return {ShardedParameter(unit, name + ".weight", weight, rank, std::move(options.weight)),
            ShardedParameter(unit, name + ".bias", bias, rank, std::move(options.bias))};
  }

  bool overlap_;
};

/// Takes this rank's columns of the input, and gives the whole output.
class RowParallelLinear : public Linear {
 public:
  /// Local.
  RowParallelLinear(Unit& unit, const std::string& name, TensorRank rank, LinearOptions options)
      : Linear(declare(unit, name, rank, std::move(options))) {}

  /// Collective in the tensor group.
  Matrix forward(const Engine& engine, const Scope& scope, const MatrixRef& x) const {
    Matrix y = multiply(scope, x);
    if (engine.tensor_group().size() > 1) engine.tensor_group().all_reduce(view(y));
    add_bias(scope, y);
    return y;
  }

  /// Local. Fires the layer's hooks, and returns the gradient of `x`.
  Matrix backward(Engine& engine, const Scope& scope, const MatrixRef& x,
                  const MatrixRef& dy) const {
    Matrix dx = input_gradient(scope, x, dy);
    give_gradients(engine, x, dy);
    return dx;
  }

 private:
  /// The bias is added after the sum, so every rank holds all of it.
  static std::pair<ShardedParameter, ShardedParameter> declare(Unit& unit, const std::string& name,
                                                               TensorRank rank,
                                                               LinearOptions options) {
    const Shape weight{options.inputs, options.outputs};
    const Shape bias{options.outputs};
    options.weight.split_dimension = 0;
    return {ShardedParameter(unit, name + ".weight", weight, rank, std::move(options.weight)),
            ShardedParameter(unit, name + ".bias", bias, TensorRank{}, std::move(options.bias))};
  }
};

}  // namespace zerort::eigen
