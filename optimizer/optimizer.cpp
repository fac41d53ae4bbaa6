#include "optimizer/optimizer.hpp"

#include <map>
#include <utility>

#include "optimizer/schedule.hpp"

namespace zerort {

Optimizer::Optimizer(const Settings& settings, const ModelSpec& model, const Plan& plan,
                     const ModelState& state, UpdateKernels& kernels)
    : counters{0, std::vector<std::int64_t>(model.parameters.size()), std::nullopt},
      settings_(settings),
      model_(model),
      plan_(plan),
      state_(state),
      kernels_(kernels) {}

void Optimizer::update(double gradient_factor, const std::vector<bool>& left_out, Stream stream) {
  // Parameters with the same group and count have the same scalars, and share a launch.
  std::map<std::pair<std::size_t, std::int64_t>, std::vector<UpdateTask>> launches;
  for (std::size_t index = 0; index < model_.parameters.size(); ++index) {
    const ParameterSpec& parameter = model_.parameters[index];
    if (!parameter.trainable() || left_out[index]) continue;
    auto& tasks = launches[{parameter.group, ++counters.parameter_updates[index]}];
    for (const std::size_t piece : plan_.pieces_of(index)) {
      if (plan_.holds_state(plan_.pieces()[piece])) tasks.push_back(task_for(piece));
    }
  }

  for (auto& [key, tasks] : launches) {
    const GroupOptions& group = model_.groups[key.first];
    UpdateStep step{next_settings(), key.second};
    step.settings.lr *= group.lr_scale;
    step.settings.weight_decay = group.weight_decay.value_or(step.settings.weight_decay);
    kernels_.update(rule_for(step), static_cast<float>(gradient_factor), std::move(tasks), stream);
  }
  ++counters.updates;
}

OptimizerSettings Optimizer::next_settings() const {
  OptimizerSettings next = settings_.optimizer;
  const Rates rates = rates_at(settings_.schedule, next, counters.updates + 1);
  next.lr = counters.lr.value_or(rates.lr);
  next.beta1 = rates.beta1.value_or(next.beta1);
  next.beta2 = rates.beta2.value_or(next.beta2);
  return next;
}

UpdateTask Optimizer::task_for(std::size_t piece) const {
  const Piece& range = plan_.pieces()[piece];
  UpdateTask task{
      state_.sums.at<float>(piece), state_.masters.at<float>(piece),           {},
      state_.weights_at(piece),     model_.parameters[range.parameter].type(), range.count};
  for (std::size_t i = 0; i < state_.moments.size(); ++i) {
    task.moments[i] = state_.moments[i].at<float>(piece);
  }
  return task;
}

}  // namespace zerort
