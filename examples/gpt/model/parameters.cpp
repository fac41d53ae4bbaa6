#include "gpt/model/parameters.hpp"

#include <functional>
#include <utility>

namespace gpt {

Parameters::Parameters(Initializer initializer, zerort::eigen::TensorRank rank)
    : initializer_(std::move(initializer)),
      rank_(rank),
      undecayed_(model_.add_group({.weight_decay = 0})) {}

zerort::Unit Parameters::begin_unit(const std::string& name) {
  unit_ = model_.add_unit(name);
  return unit_;
}

zerort::Parameter Parameters::add(const std::string& name, const zerort::Shape& shape) {
  const bool matrix = shape.extents().size() > 1;
  const zerort::eigen::ShardedParameter whole(unit_, name, shape, {}, options(name, matrix));
  by_name_.emplace(name, whole);
  return whole.parameter();
}

zerort::eigen::ColumnParallelLinear Parameters::add_column_parallel(const std::string& name,
                                                                    std::int64_t inputs,
                                                                    std::int64_t outputs,
                                                                    int parts) {
  const zerort::eigen::ColumnParallelLinear layer(unit_, name, rank_,
                                                  linear_options(name, inputs, outputs), parts);
  remember(name, layer);
  return layer;
}

zerort::eigen::RowParallelLinear Parameters::add_row_parallel(const std::string& name,
                                                              std::int64_t inputs,
                                                              std::int64_t outputs) {
  const zerort::eigen::RowParallelLinear layer(unit_, name, rank_,
                                               linear_options(name, inputs, outputs));
  remember(name, layer);
  return layer;
}

zerort::ParameterOptions Parameters::options(const std::string& name, bool decays) const {
  return {.init = std::bind_front(initializer_, name),
          .group = decays ? zerort::Group() : undecayed_};
}

zerort::eigen::LinearOptions Parameters::linear_options(const std::string& name,
                                                        std::int64_t inputs,
                                                        std::int64_t outputs) const {
  return {inputs, outputs, options(name + ".weight", true), options(name + ".bias", false)};
}

void Parameters::remember(const std::string& name, const zerort::eigen::Linear& layer) {
  by_name_.emplace(name + ".weight", layer.weight());
  by_name_.emplace(name + ".bias", layer.bias());
}

}  // namespace gpt
