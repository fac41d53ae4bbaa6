#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <zerort/eigen.hpp>

#include "gpt/training/architecture.hpp"

namespace gpt {

using zerort::Engine;
using zerort::Scope;
using zerort::eigen::Loan;
using zerort::eigen::Matrix;
using zerort::eigen::Weights;

/// Where the layers declare their parameters. Each gets its initial values and its group here.
class Parameters {
 public:
  Parameters(Initializer initializer, zerort::eigen::TensorRank rank);

  /// The parameters that follow belong to this unit.
  zerort::Unit begin_unit(const std::string& name);
  zerort::Parameter add(const std::string& name, const zerort::Shape& shape);
  zerort::eigen::ColumnParallelLinear add_column_parallel(const std::string& name,
                                                          std::int64_t inputs, std::int64_t outputs,
                                                          int parts = 1);
  zerort::eigen::RowParallelLinear add_row_parallel(const std::string& name, std::int64_t inputs,
                                                    std::int64_t outputs);

  const zerort::Model& model() const { return model_; }
  const zerort::eigen::ShardedParameter& named(const std::string& name) const {
    return by_name_.at(name);
  }

 private:
  zerort::ParameterOptions options(const std::string& name, bool decays) const;
  zerort::eigen::LinearOptions linear_options(const std::string& name, std::int64_t inputs,
                                              std::int64_t outputs) const;
  void remember(const std::string& name, const zerort::eigen::Linear& layer);

  Initializer initializer_;
  zerort::eigen::TensorRank rank_;
  zerort::Model model_;
  zerort::Group undecayed_;
  zerort::Unit unit_;
  std::map<std::string, zerort::eigen::ShardedParameter> by_name_;
};

}  // namespace gpt
