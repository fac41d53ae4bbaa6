#include "backward.hpp"

#include <algorithm>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "intake.hpp"
#include "tensors.hpp"
#include "thread_record.hpp"

namespace zerort {
namespace {

std::optional<std::string> fault_of(const at::Tensor& loss) {
  if (loss.numel() != 1) {
    return "the loss has the shape " + shape_of(loss).to_string() + "; it must be one number";
  }
  if (loss.requires_grad()) return std::nullopt;
  return "the loss does not require a gradient; was it computed under NoGradGuard? To give no "
         "gradient on purpose, call backward({})";
}

std::string describe_current_exception() {
  try {
    throw;
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an unknown exception";
  }
}

bool takes(TorchState& trainer, const at::Tensor& loss) {
  return loss.defined() && trainer.micro_batch();
}

/// Every rank makes the same moves in the same order, whether or not its graph runs to the end.
class TorchBackward {
 public:
  TorchBackward(const TorchGraph& graph, std::span<TorchState* const> trainers)
      : graph_(graph), rewinder_(std::make_shared<TorchRewinder>(graph, trainers)) {
    TorchThreadRecord::current().rewinder = rewinder_;
    for (TorchState* trainer : trainers) intakes_.emplace_back(*trainer);
  }

  void run(const at::Tensor& loss) {
    // The smallest, so that no trainer's gradients overflow for another's sake.
    std::optional<double> scale;
    for (const TorchIntake& intake : intakes_) {
      TorchState& trainer = intake.trainer();
      trainer.check_module();
      const double own = trainer.engine().loss_scale();
      if (takes(trainer, loss)) scale = std::min(own, scale.value_or(own));
    }
    if (!scale) return;
    for (TorchIntake& intake : intakes_) {
      if (!takes(intake.trainer(), loss)) continue;
      Engine& engine = intake.trainer().engine();
      if (engine.monitoring()) engine.record_loss(loss.item<double>());
      intake.expect(graph_, *scale);
    }
    const auto before = std::make_shared<const TorchGraph::BeforeNode>(
        [this](std::uint64_t node) { advance_to(node); });
    graph_.call_before_each_node(before);
    differentiate(loss, *scale);
  }

  void give_up() {
    for (TorchIntake& intake : intakes_) intake.give_up();
  }

  void finish() {
    advance_to(std::nullopt);
    for (TorchIntake& intake : intakes_) {
      intake.begin(*rewinder_);
      intake.pass(std::nullopt);
      intake.trainer().engine().end_backward();
    }
  }

 private:
  void advance_to(std::optional<std::uint64_t> node) {
    TorchIntake& first = intakes_.front();
    do {
      if (!first.begun() && rewinder_->left_alone(first.trainer())) first.begin(*rewinder_);
      for (TorchIntake& intake : intakes_) intake.pass(node);
    } while (rewinder_->move_towards(node));
  }

  const TorchGraph& graph_;
  std::shared_ptr<TorchRewinder> rewinder_;
  std::list<TorchIntake> intakes_;
};

void refuse_misuse(const at::Tensor& loss, std::span<TorchState* const> trainers) {
  if (!TorchThreadRecord::current().rewinder.expired()) {
    throw InputError(
        "a trainer's backward() was called within another backward pass; a custom function must "
        "call torch::autograd::backward()");
  }
  if (TorchThreadRecord::current().generating != nullptr) {
    throw InputError("backward() was called within generate()");
  }
  std::optional<std::string> refusal;
  for (TorchState* trainer : trainers) {
    const auto fault = takes(*trainer, loss) ? fault_of(loss) : std::nullopt;
    trainer->note_refusal(fault);
    if (fault) refusal = fault;
  }
  if (!refusal) return;
  for (TorchState* trainer : trainers) trainer->note_refusal(refusal);
  throw InputError(*refusal);
}

// A loop that forgets step() would train on one micro-batch again and again.
void refuse_second_gradient(const TorchGraph& graph, std::span<TorchState* const> trainers) {
  if (std::ranges::none_of(trainers, [&](TorchState* each) { return each->lacks_step(graph); }))
    return;
  const std::string cause =
      "the module was given a second gradient in one micro-batch, from a forward pass that came "
      "after backward(); call step() between them, or add the losses";
  for (TorchState* trainer : trainers) trainer->refuse_backward(cause);
  throw InputError(cause);
}

}  // namespace

void run_backward(const at::Tensor& loss, std::span<TorchState* const> trainers) {
  refuse_misuse(loss, trainers);
  // An idle rank's graph does not run, but it says which forward passes its peers' graphs need.
  const TorchGraph graph(loss);
  refuse_second_gradient(graph, trainers);
  for (TorchState* trainer : trainers) {
    if (!trainer->start_backward(graph)) return;
  }

  TorchBackward backward(graph, trainers);
  try {
    backward.run(loss);
  } catch (const CommunicationError&) {
    throw;  // No peer is left to keep in step with.
  } catch (...) {
    const std::string cause = "the backward pass failed: " + describe_current_exception();
    backward.give_up();
    backward.finish();
    // Last, so that the engine plays any further pass that this rank now leaves out.
    for (TorchState* trainer : trainers) trainer->fail_backward(cause);
    throw;
  }
  backward.finish();
}

}  // namespace zerort
