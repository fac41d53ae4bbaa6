#include "optimizer/optimizer.hpp"

#include <xxhash.h>

#include <map>
#include <tuple>
#include <utility>

#include "base/fail.hpp"
#include "optimizer/group_settings.hpp"
#include "optimizer/schedule.hpp"

namespace zerort {
namespace {

bool needs_whole_tensors(OptimizerType type) {
  return type == OptimizerType::lamb || type == OptimizerType::muon;
}

/// Unset values are -1, which no setting can be.
std::array<double, 5> values_of(const GroupSettings& own) {
  return {own.lr.value_or(-1), own.weight_decay.value_or(-1), own.beta1.value_or(-1),
          own.beta2.value_or(-1), own.epsilon.value_or(-1)};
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

Optimizer::Optimizer(OptimizerParts parts)
    : counters{0, std::vector<std::int64_t>(parts.model.parameters.size()), std::nullopt},
      trained(parts.model.parameters.size()),
      parts_(parts),
      groups_(parts.model.parameters.size()) {
  if (parts_.settings.optimizer.type == OptimizerType::muon) orthogonalizer_.emplace(parts_);
}

void Optimizer::allocate(const Allocator& allocator) {
  allocator_ = allocator;
  if (!needs_whole_tensors(parts_.settings.optimizer.type)) return;
  if (orthogonalizer_) refuse_stacks_of_matrices(parts_.model);
  const Allocate device_memory = allocator(MemoryKind::device, "optimizer buffers");
  norms_.emplace(parts_, device_memory, allocator(MemoryKind::pinned, "optimizer buffers"));
  if (orthogonalizer_) orthogonalizer_->allocate(device_memory);
}

void Optimizer::update(double gradient_factor, std::span<const std::size_t> parameters,
                       Stream stream) {
  if (parts_.settings.optimizer.maximize) gradient_factor = -gradient_factor;
  // Parameters with the same rule, group and count have the same scalars, and share a launch.
  using Alike = std::tuple<OptimizerType, std::size_t, std::array<double, 5>, std::int64_t>;
  std::map<Alike, std::vector<std::size_t>> launches;
  std::vector<std::size_t> unfinished;
  for (const std::size_t index : parameters) {
    const ParameterSpec& parameter = parts_.model.parameters[index];
    const OptimizerType type = type_for(index);
    launches[{type, parameter.group, values_of(groups_[index]),
              ++counters.parameter_updates[index]}]
        .push_back(index);
    trained[index] = true;
    if (needs_whole_tensors(type)) unfinished.push_back(index);
  }

  for (const auto& [key, alike] : launches) {
    const UpdateStep step = step_for(alike.front());
    // A group's momentum of 0 must not choose the rule that leaves the velocity as it was.
    const bool keeps_velocity =
        step.settings.type == OptimizerType::sgd && parts_.state.moments() > 0;
    run(keeps_velocity ? MomentumRule(step) : rule_for(step), gradient_factor, alike, stream);
  }
  if (!unfinished.empty()) {
    orthogonalizer_ ? step_orthogonally(unfinished, stream)
                    : step_by_trust_ratio(unfinished, stream);
  }
  ++counters.updates;
}

void Optimizer::set_group(std::span<const std::size_t> parameters, const GroupSettings& settings) {
  for (const std::size_t index : parameters) {
    check_group_settings(settings, parts_.model.parameters[index], parts_.settings.optimizer);
  }
  for (const std::size_t index : parameters) {
    groups_[index] = settings;
    set_from_loop_ = set_from_loop_ || !parts_.model.parameters[index].local();
  }
}

void Optimizer::set_updates(std::size_t parameter, std::int64_t updates) {
  counters.parameter_updates[parameter] = updates;
  if (updates > 0) trained[parameter] = true;
  set_from_loop_ = set_from_loop_ || !parts_.model.parameters[parameter].local();
}

std::string Optimizer::describe_next() const {
  std::string text = fmt::format("at the rate {}", learning_rate());
  if (!set_from_loop_) return text;
  std::uint32_t hash = 0;
  for (std::size_t index = 0; index < groups_.size(); ++index) {
    if (parts_.model.parameters[index].local()) continue;
    const std::array<double, 5> values = values_of(groups_[index]);
    hash = XXH32(values.data(), sizeof values, hash);
    hash = XXH32(&counters.parameter_updates[index], sizeof(std::int64_t), hash);
  }
  return fmt::format("{}, with set_group() and set_updates() hashing to {:08x}", text, hash);
}

OptimizerType Optimizer::type_for(std::size_t parameter) const {
  return optimizer_for(parts_.model.parameters[parameter], parts_.settings.optimizer.type);
}

// By the parameter's name, the element and the count of updates, none of which follows the ranks.
Rounding Optimizer::rounding_for(const Tile& tile) const {
  const Piece& piece = parts_.plan.pieces()[tile.piece];
  const std::string& name = parts_.model.parameters[piece.parameter].name;
  return Rounding::stochastic(XXH32(name.data(), name.size(), 0),
                              counters.parameter_updates[piece.parameter])
      .from(piece.offset + tile.first);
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
  step.settings.weight_decay = group.weight_decay.value_or(step.settings.weight_decay);
  apply_group_settings(groups_[parameter], step.settings);
  step.settings.lr *= group.lr_scale;
  return step;
}

TileAccess Optimizer::access_for(const Rule& rule) const {
  using enum Stored;
  TileAccess access{parts_.state.update_side(), {master, sum}, {master, weights}};
  if (finds_direction(rule)) access.writes = {sum};
  for (int index = 0; index < moments_used_by(rule); ++index) {
    access.reads.push_back(index == 0 ? first_moment : second_moment);
    access.writes.push_back(access.reads.back());
  }
  return access;
}

void Optimizer::rehearse(std::span<const std::size_t> parameters) {
  for (const std::size_t parameter : parameters) {
    const UpdateStep step{next_settings(type_for(parameter)), 1};
    std::vector passes{access_for(rule_for(step))};
    if (needs_whole_tensors(step.settings.type)) {
      passes.push_back({Side::device, {Stored::sum}});
      if (!orthogonalizer_) passes.push_back({Side::device, {Stored::master}});
      passes.push_back(access_for(SgdRule(step)));
    }
    for (const TileAccess& access : passes)
      parts_.state.for_each_tile({&parameter, 1}, access, {}, [](std::span<const Tile>) {});
  }
}

void Optimizer::run(const Rule& rule, double gradient_factor,
                    std::span<const std::size_t> parameters, Stream stream) {
  const TileAccess access = access_for(rule);
  parts_.state.for_each_tile(parameters, access, stream, [&](std::span<const Tile> tiles) {
    // The caller may hold the weights' addresses, so garbage must not get into them.
    if (parts_.state.disk().failure()) return;
    std::vector<UpdateTask> tasks;
    tasks.reserve(tiles.size());
    for (const Tile& tile : tiles) tasks.push_back(task_for(tile, rounding_for(tile)));
    const bool on_host = access.side == Side::host;
    (on_host ? host_updates_ : parts_.updates)
        .update(rule, static_cast<float>(gradient_factor), std::move(tasks),
                on_host ? Stream{} : stream);
  });
}

void Optimizer::step_by_trust_ratio(const std::vector<std::size_t>& parameters, Stream stream) {
  std::vector<TensorNorms::Tensor> tensors;
  for (const std::size_t parameter : parameters) {
    tensors.push_back({Stored::master, parameter});
    tensors.push_back({Stored::sum, parameter});
  }
  const std::vector<double> norms = norms_->measure(tensors, stream);

  for (std::size_t i = 0; i < parameters.size(); ++i) {
    UpdateStep step = step_for(parameters[i]);
    const double scale = LambRule::step_scale(step, norms[2 * i], norms[2 * i + 1]);
    step.settings.weight_decay = 0;  // It is part of the direction.
    run(SgdRule(step), scale, {&parameters[i], 1}, stream);
  }
}

void Optimizer::step_orthogonally(const std::vector<std::size_t>& parameters, Stream stream) {
  std::vector<TensorNorms::Tensor> tensors(parameters.size());
  std::vector<Orthogonalizer::Matrix> matrices(parameters.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i] = {Stored::sum, parameters[i]};
  const std::vector<double> norms = norms_->measure(tensors, stream);
  for (std::size_t i = 0; i < matrices.size(); ++i) matrices[i] = {parameters[i], norms[i]};
  orthogonalizer_->orthogonalize(std::move(matrices), stream);

  for (const std::size_t parameter : parameters) {
    run(SgdRule(step_for(parameter)), orthogonalizer_->step_scale(parameter), {&parameter, 1},
        stream);
  }
}

}  // namespace zerort
