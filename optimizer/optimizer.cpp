#include "optimizer/optimizer.hpp"

#include <map>
#include <tuple>
#include <utility>

#include "base/fail.hpp"
#include "optimizer/schedule.hpp"

namespace zerort {
namespace {

bool needs_whole_tensors(OptimizerType type) {
  return type == OptimizerType::lamb || type == OptimizerType::muon;
}

/// DeepSpeed's Muon takes a stack of matrices one by one. Leaving it to AdamW would train
/// otherwise.
void refuse_stacks_of_matrices(const ModelSpec& model) {
  for (const ParameterSpec& parameter : model.parameters) {
    const std::size_t dimensions = parameter.shape.extents().size();
    if (dimensions < 3 || muon_takes(parameter)) continue;
    ParameterSpec as_matrix = parameter;
    as_matrix.shape = Shape{1, parameter.elements()};
    if (!muon_takes(as_matrix)) continue;  // Such as an embedding, or a frozen one.
    fail(
        "optimizer.type is Muon, but '{}' has {} dimensions, and stacks of matrices are not "
        "implemented; declare each matrix as a parameter, or choose another optimizer",
        parameter.name, dimensions);
  }
}

}  // namespace

std::int64_t Optimizer::working_bytes(const Settings& settings, const ModelSpec& model,
                                      const Plan& plan) {
  const OptimizerType type = settings.optimizer.type;
  if (!needs_whole_tensors(type)) return 0;
  return TensorNorms::device_bytes(model, plan) + TensorNorms::host_bytes(model) +
         (type == OptimizerType::muon ? Orthogonalizer::bytes(model) : 0);
}

Optimizer::Optimizer(OptimizerParts parts)
    : counters{0, std::vector<std::int64_t>(parts.model.parameters.size()), std::nullopt},
      parts_(std::move(parts)) {
  if (parts_.settings.optimizer.type == OptimizerType::muon) orthogonalizer_.emplace(parts_);
}

void Optimizer::allocate(const Allocate& device_memory, const Allocate& host_memory) {
  if (!needs_whole_tensors(parts_.settings.optimizer.type)) return;
  if (orthogonalizer_) refuse_stacks_of_matrices(parts_.model);
  norms_.emplace(parts_, device_memory, host_memory);
  if (orthogonalizer_) orthogonalizer_->allocate(device_memory);
}

void Optimizer::update(double gradient_factor, const std::vector<bool>& left_out, Stream stream) {
  if (parts_.settings.optimizer.maximize) gradient_factor = -gradient_factor;
  // Parameters with the same rule, group and count have the same scalars, and share a launch.
  std::map<std::tuple<OptimizerType, std::size_t, std::int64_t>, std::vector<std::size_t>> launches;
  std::vector<std::size_t> unfinished;
  for (std::size_t index = 0; index < parts_.model.parameters.size(); ++index) {
    const ParameterSpec& parameter = parts_.model.parameters[index];
    if (!parameter.trainable() || left_out[index]) continue;
    const OptimizerType type = type_for(index);
    launches[{type, parameter.group, ++counters.parameter_updates[index]}].push_back(index);
    if (needs_whole_tensors(type)) unfinished.push_back(index);
  }

  for (const auto& [key, parameters] : launches) {
    parts_.updates.update(rule_for(step_for(parameters.front())),
                          static_cast<float>(gradient_factor), tasks_for(parameters), stream);
  }
  if (!unfinished.empty()) {
    orthogonalizer_ ? step_orthogonally(unfinished, stream)
                    : step_by_trust_ratio(unfinished, stream);
  }
  ++counters.updates;
}

OptimizerType Optimizer::type_for(std::size_t parameter) const {
  const OptimizerType type = parts_.settings.optimizer.type;
  const bool left_to_adam =
      type == OptimizerType::muon && !muon_takes(parts_.model.parameters[parameter]);
  return left_to_adam ? OptimizerType::adamw : type;
}

OptimizerSettings Optimizer::next_settings(OptimizerType type) const {
  OptimizerSettings next = parts_.settings.optimizer;
  const double reported_lr = next.muon_lr.value_or(next.lr);
  next.lr = type == next.type ? reported_lr : next.adam_lr.value_or(next.lr);
  // A rate from the loop stands for the reported one, and Muon's other keeps its ratio to that.
  const double ratio = reported_lr > 0 ? next.lr / reported_lr : 1;

  const Rates rates = rates_at(parts_.settings.schedule, next, counters.updates + 1);
  next.type = type;
  next.lr = counters.lr ? *counters.lr * ratio : rates.lr;
  next.beta1 = rates.beta1.value_or(next.beta1);
  next.beta2 = rates.beta2.value_or(next.beta2);
  return next;
}

UpdateStep Optimizer::step_for(std::size_t parameter) const {
  const GroupOptions& group = parts_.model.groups[parts_.model.parameters[parameter].group];
  UpdateStep step{next_settings(type_for(parameter)), counters.parameter_updates[parameter]};
  step.settings.lr *= group.lr_scale;
  step.settings.weight_decay = group.weight_decay.value_or(step.settings.weight_decay);
  return step;
}

std::vector<UpdateTask> Optimizer::tasks_for(const std::vector<std::size_t>& parameters) const {
  const ModelState& state = parts_.state;
  std::vector<UpdateTask> tasks;
  for (const std::size_t parameter : parameters) {
    for (const std::size_t index : parts_.plan.pieces_of(parameter)) {
      const Piece& piece = parts_.plan.pieces()[index];
      if (!parts_.plan.holds_state(piece)) continue;
      UpdateTask task{.sum = state.sums.at<float>(index),
                      .master = state.masters.at<float>(index),
                      .weights = state.weights_at(index),
                      .type = parts_.model.parameters[parameter].type(),
                      .count = piece.count};
      for (std::size_t i = 0; i < state.moments.size(); ++i) {
        task.moments[i] = state.moments[i].at<float>(index);
      }
      tasks.push_back(task);
    }
  }
  return tasks;
}

void Optimizer::step_by_trust_ratio(const std::vector<std::size_t>& parameters, Stream stream) {
  std::vector<TensorNorms::Tensor> tensors;
  for (const std::size_t parameter : parameters) {
    tensors.push_back({&parts_.state.masters, parameter});
    tensors.push_back({&parts_.state.sums, parameter});
  }
  const std::vector<double> norms = norms_->measure(tensors, stream);

  for (std::size_t i = 0; i < parameters.size(); ++i) {
    UpdateStep step = step_for(parameters[i]);
    const double scale = LambRule::step_scale(step, norms[2 * i], norms[2 * i + 1]);
    step.settings.weight_decay = 0;  // It is part of the direction.
    parts_.updates.update(SgdRule(step), static_cast<float>(scale), tasks_for({parameters[i]}),
                          stream);
  }
}

void Optimizer::step_orthogonally(const std::vector<std::size_t>& parameters, Stream stream) {
  std::vector<TensorNorms::Tensor> tensors(parameters.size());
  std::vector<Orthogonalizer::Matrix> matrices(parameters.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i] = {&parts_.state.sums, parameters[i]};
  const std::vector<double> norms = norms_->measure(tensors, stream);
  for (std::size_t i = 0; i < matrices.size(); ++i) matrices[i] = {parameters[i], norms[i]};
  orthogonalizer_->orthogonalize(std::move(matrices), stream);

  for (const std::size_t parameter : parameters) {
    parts_.updates.update(SgdRule(step_for(parameter)),
                          static_cast<float>(orthogonalizer_->step_scale(parameter)),
                          tasks_for({parameter}), stream);
  }
}

}  // namespace zerort
