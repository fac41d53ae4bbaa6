#include "graph.hpp"

#include <ATen/SequenceNumber.h>
#include <c10/core/AutogradState.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

namespace zerort {
namespace {

namespace autograd = torch::autograd;

/// What autograd numbers a leaf's accumulator with, to run it first.
constexpr std::uint64_t kAccumulator = std::numeric_limits<std::uint64_t>::max();

class BeforeNode final : public autograd::FunctionPreHook {
 public:
  BeforeNode(const std::function<void(std::uint64_t)>& call, std::uint64_t number)
      : call_(call), number_(number) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    call_(number_);
    return gradients;
  }

 private:
  const std::function<void(std::uint64_t)>& call_;
  std::uint64_t number_;
};

class AfterAccumulation final : public autograd::PostAccumulateGradHook {
 public:
  explicit AfterAccumulation(std::function<void(const at::Tensor&)> take)
      : take_(std::move(take)) {}

  void operator()(const at::Tensor& leaf) override {
    const at::Tensor gradient = std::exchange(leaf.mutable_grad(), {});
    if (gradient.defined()) take_(gradient);
  }

 private:
  std::function<void(const at::Tensor&)> take_;
};

/// LibTorch has no hook for the forward pass. But each differentiable operation asks its inputs
/// whether they have a forward-mode gradient, and that call is virtual.
struct WatchedLeaf final : autograd::AutogradMeta {
  const at::Tensor& fw_grad(std::uint64_t level, const at::TensorBase& self) const override {
    if (note && c10::GradMode::is_enabled()) note();
    return AutogradMeta::fw_grad(level, self);
  }

  std::function<void()> note;
};

}  // namespace

std::uint64_t next_node_number() { return at::sequence_number::peek(); }

TorchGraph::TorchGraph(const at::Tensor& loss, double scale)
    : loss_(scale == 1 ? loss : loss.to(c10::kFloat).mul(scale)),
      range_{kAccumulator, loss.grad_fn() ? loss.grad_fn()->sequence_nr() + 1 : 0} {
  std::vector<autograd::Node*> pending;
  const auto find = [&](autograd::Node* node, std::uint64_t user) {
    if (node == nullptr) return;
    const auto [known, is_new] = nodes_.try_emplace(node, user);
    known->second = std::min(known->second, user);
    if (is_new) pending.push_back(node);
  };
  find(loss_.grad_fn().get(), kAccumulator);
  while (!pending.empty()) {
    const autograd::Node* node = pending.back();
    pending.pop_back();
    range_.first = std::min(range_.first, node->sequence_nr());
    for (const autograd::Edge& edge : node->next_edges()) {
      find(edge.function.get(), node->sequence_nr());
    }
  }
}

std::optional<std::uint64_t> TorchGraph::first_use(const at::Tensor& leaf) const {
  if (leaf.is_same(loss_)) return kAccumulator;
  const auto found = nodes_.find(autograd::impl::try_get_grad_accumulator(leaf).get());
  if (found == nodes_.end()) return std::nullopt;
  return found->second;
}

void TorchGraph::backward(const std::function<void(std::uint64_t)>& before) const {
  // Each of autograd's queues runs its newest node first, but with a thread for each device there
  // would be several.
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&, threads = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(threads);
    if (!before) return;
    for (const auto& [node, user] : nodes_) {
      std::erase_if(node->pre_hooks(),
                    [](const auto& hook) { return dynamic_cast<BeforeNode*>(hook.get()); });
    }
  });
  state.set_multithreading_enabled(false);
  for (const auto& [node, user] : nodes_) {
    if (!before || node->sequence_nr() == kAccumulator) continue;
    node->add_pre_hook(std::make_unique<BeforeNode>(before, node->sequence_nr()));
  }
  loss_.backward();
}

void take_gradients(const at::Tensor& leaf, std::function<void(const at::Tensor&)> take) {
  autograd::impl::set_post_acc_grad_hooks(leaf,
                                          std::make_unique<AfterAccumulation>(std::move(take)));
}

void stop_taking_gradients(const at::Tensor& leaf) {
  autograd::impl::set_post_acc_grad_hooks(leaf, nullptr);
}

bool gradients_are_taken(const at::Tensor& leaf) {
  return autograd::impl::get_autograd_meta(leaf) != nullptr &&
         autograd::impl::post_acc_grad_hooks(leaf) != nullptr;
}

void watch_uses(const at::Tensor& leaf, std::function<void()> note) {
  auto watched = std::make_unique<WatchedLeaf>();
  watched->note = std::move(note);
  if (autograd::AutogradMeta* old = autograd::impl::get_autograd_meta(leaf)) {
    watched->requires_grad_ = old->requires_grad_;
    watched->grad_accumulator_ = old->grad_accumulator_;
    watched->hooks_ = std::move(old->hooks_);
    watched->cpp_hooks_list_ = std::move(old->cpp_hooks_list_);
    watched->post_acc_grad_hooks_ = std::move(old->post_acc_grad_hooks_);
  }
  leaf.unsafeGetTensorImpl()->set_autograd_meta(std::move(watched));
}

void stop_watching_uses(const at::Tensor& leaf) {
  auto* watched = dynamic_cast<WatchedLeaf*>(autograd::impl::get_autograd_meta(leaf));
  if (watched != nullptr) watched->note = nullptr;
}

}  // namespace zerort
