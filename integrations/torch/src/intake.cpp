#include "intake.hpp"

#include <algorithm>
#include <utility>

namespace zerort {

TorchIntake::TorchIntake(TorchState& trainer) : trainer_(trainer) { trainer_.intake = this; }

TorchIntake::~TorchIntake() {
  give_up();
  trainer_.intake = nullptr;
}

void TorchIntake::expect(const TorchGraph& graph, double scale) {
  Engine& engine = trainer_.engine();
  factor_ = engine.loss_scale() / scale;
  for (TorchWeight& weight : trainer_.declared().weights) {
    weight.note_backward(engine.version(weight.handle()), graph.range());
    if (weight.frozen()) continue;
    const std::optional<std::uint64_t> use = graph.first_use(weight.tensor());
    // A custom function that runs a backward pass of its own adds to `.grad` each time.
    const std::optional<std::uint64_t> caller = weight.first_caller_in(graph);
    const std::uint64_t last =
        std::min(use.value_or(kBeforeAnyNode), caller.value_or(kBeforeAnyNode));
    if (caller || !use) held_[&weight] = last;
    if (trainer_.is_outside(weight)) outside_[&weight] = last;
  }
}

void TorchIntake::receive(TorchWeight& weight) {
  if (!factor_) return weight.tensor().mutable_grad().reset();
  if (!may_give()) held_.try_emplace(&weight, kBeforeAnyNode);
  if (!held_.contains(&weight)) give(weight);
}

void TorchIntake::pass(std::optional<std::uint64_t> node) {
  if (!may_give()) return;
  for (auto next = held_.begin(); next != held_.end();) {
    const auto [weight, last] = *next++;
    if (node && last <= *node) continue;
    held_.erase(weight);
    give(*weight);
  }
}

void TorchIntake::give_up() {
  for (const auto& [weight, last] : std::exchange(held_, {}))
    weight->tensor().mutable_grad().reset();
  factor_.reset();
}

void TorchIntake::begin(const TorchRewinder& rewinder) {
  if (std::exchange(begun_, true)) return;
  for (const auto& [weight, last] : outside_) {
    trainer_.engine().expect_gradient(weight->handle(), rewinder.moves_before(last));
  }
  trainer_.engine().begin_backward();
}

// Stage 2 reduces a gradient when it is given. Stage 3 waits for begin_backward() by itself.
bool TorchIntake::may_give() const { return begun_ || trainer_.stage() != 2; }

void TorchIntake::give(TorchWeight& weight) {
  const at::Tensor gradient = std::exchange(weight.tensor().mutable_grad(), {});
  // Said early, or the gradients that follow it in the plan would wait for the end of the pass.
  if (!gradient.defined()) return trainer_.engine().gradient_unused(weight.handle());
  at::Tensor dense = gradient.to_dense().contiguous();
  if (factor_ != 1) dense = dense * factor_.value_or(1);
  const View view = view_of(dense);
  trainer_.engine().gradient_ready(
      weight.handle(), view, [held = std::move(dense)]() mutable { held.reset(); },
      current_stream(trainer_.device()));
}

}  // namespace zerort
