// The public classes, which are handles on a TorchState.
#include <algorithm>
#include <utility>
#include <vector>

#include "backward.hpp"
#include "state.hpp"

namespace zerort {

TorchScope::TorchScope() = default;
TorchScope::TorchScope(std::unique_ptr<Open> open) : open_(std::move(open)) {}
TorchScope::TorchScope(TorchScope&&) noexcept = default;
TorchScope& TorchScope::operator=(TorchScope&&) noexcept = default;
TorchScope::~TorchScope() = default;

TorchScope TorchUnit::gather() const {
  const std::shared_ptr<TorchState> trainer = trainer_.lock();
  return trainer ? trainer->gather(index_) : TorchScope();
}

TorchTrainer::TorchTrainer(const World& world, const Config& config, torch::nn::Module& module,
                           TorchOptions options)
    : state_(TorchState::start(world, config, module, std::move(options))) {}

void TorchTrainer::backward(const at::Tensor& loss) { zerort::backward(loss, {*this}); }

void backward(const at::Tensor& loss,
              const std::vector<std::reference_wrapper<TorchTrainer>>& trainers) {
  if (trainers.empty()) throw InputError("backward() was given no trainer");
  std::vector<TorchState*> states;
  for (const TorchTrainer& trainer : trainers) {
    if (std::ranges::find(states, &trainer.state()) != states.end()) {
      throw InputError("backward() was given one trainer twice");
    }
    states.push_back(&trainer.state());
  }
  run_backward(loss, states);
}

void TorchTrainer::generate(const std::function<void()>& body) { state().generate(body); }

StepResult TorchTrainer::step(StepOptions options) { return state().step(options); }

TorchScope TorchTrainer::gather_all() { return state().gather(std::nullopt); }

void TorchTrainer::freeze(const std::vector<at::Tensor>& parameters) {
  state().set_frozen(parameters, true);
}

void TorchTrainer::unfreeze(const std::vector<at::Tensor>& parameters) {
  state().set_frozen(parameters, false);
}

Engine& TorchTrainer::engine() { return state().engine(); }

Parameter TorchTrainer::parameter(const std::string& name) const { return state().parameter(name); }

c10::Device TorchTrainer::device() const { return state().device(); }

TorchState& TorchTrainer::state() const {
  if (!state_) throw InputError("this TorchTrainer has been moved from");
  return *state_;
}

}  // namespace zerort
