#include "graph.hpp"

#include <ATen/SequenceNumber.h>
#include <c10/core/AutogradState.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

namespace zerort {
namespace {

namespace autograd = torch::autograd;

class BeforeNodeHook final : public autograd::FunctionPreHook {
 public:
  BeforeNodeHook(std::weak_ptr<const TorchGraph::BeforeNode> call, std::uint64_t number)
      : call_(std::move(call)), number_(number) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    if (const auto call = call_.lock()) (*call)(number_);
    return gradients;
  }

 private:
  std::weak_ptr<const TorchGraph::BeforeNode> call_;
  std::uint64_t number_;
};

class AfterAccumulation final : public autograd::PostAccumulateGradHook {
 public:
  explicit AfterAccumulation(std::function<void()> take) : take_(std::move(take)) {}

  void operator()(const at::Tensor& leaf) override {
    if (leaf.grad().defined()) take_();
  }

 private:
  std::function<void()> take_;
};

/// LibTorch has no hook for the forward pass. But each differentiable operation asks its inputs
/// whether they have a forward-mode gradient, and that call is virtual.
struct WatchedLeaf final : autograd::AutogradMeta {
  const at::Tensor& fw_grad(std::uint64_t level, const at::TensorBase& self) const override {
    if (note) note();
    return AutogradMeta::fw_grad(level, self);
  }

  std::function<void()> note;
};

}  // namespace

std::uint64_t next_node_number() { return at::sequence_number::peek(); }

std::uint64_t thread_number() { return at::RecordFunction::currentThreadId(); }

TorchGraph::TorchGraph(const at::Tensor& loss) : loss_(loss) {
  if (loss.defined()) walk(loss.grad_fn().get(), [](autograd::Node*) { return true; });
}

TorchGraph TorchGraph::running() {
  // It is empty unless autograd was asked for the gradients of certain tensors.
  const auto& plan = *autograd::get_current_graph_task_exec_info();
  TorchGraph graph;
  graph.walk(autograd::get_current_node().get(), [&](autograd::Node* node) {
    return plan.empty() || (plan.contains(node) && plan.at(node).needed_);
  });
  return graph;
}

void TorchGraph::call_after_running(std::function<void()> call) {
  autograd::Engine::get_default_engine().queue_callback(std::move(call));
}

void TorchGraph::walk(autograd::Node* root, const std::function<bool(autograd::Node*)>& runs) {
  if (root == nullptr) return;
  root_number_ = root->sequence_nr();
  range_.end = root_number_ + 1;
  nodes_[root] = kBeforeAnyNode;
  for (std::vector pending{root}; !pending.empty();) {
    const autograd::Node* node = pending.back();
    pending.pop_back();
    const std::uint64_t number = node->sequence_nr();
    if (number == kBeforeAnyNode) continue;
    range_.first = std::min(range_.first, number);
    custom_[{node->thread_id(), number}] = node->name().starts_with("torch::autograd::CppNode");
    for (const autograd::Edge& edge : node->next_edges()) {
      if (!edge.is_valid() || !runs(edge.function.get())) continue;
      const auto [known, is_new] = nodes_.try_emplace(edge.function.get(), number);
      known->second = std::min(known->second, number);
      if (is_new) pending.push_back(known->first);
    }
  }
}

bool TorchGraph::has_any(std::uint64_t thread, NodeRange numbers) const {
  if (numbers.end <= range_.first) return false;
  const auto found = custom_.lower_bound({thread, numbers.first});
  return found != custom_.end() && found->first < std::pair(thread, numbers.end);
}

std::optional<std::uint64_t> TorchGraph::first_use(const at::Tensor& leaf) const {
  if (leaf.is_same(loss_)) return kBeforeAnyNode;
  const auto found = nodes_.find(autograd::impl::try_get_grad_accumulator(leaf).get());
  if (found == nodes_.end()) return std::nullopt;
  return found->second;
}

// A function's node is made before its forward() runs, and no node of the graph is made within it.
std::optional<std::uint64_t> TorchGraph::caller_at(std::uint64_t thread, std::uint64_t next) const {
  if (next <= range_.first) return std::nullopt;
  const auto later = custom_.lower_bound({thread, next});
  if (later == custom_.begin()) return std::nullopt;
  const auto& [place, custom] = *std::prev(later);
  if (!custom || place.first != thread) return std::nullopt;
  return place.second;
}

void TorchGraph::call_before_each_node(const std::weak_ptr<const BeforeNode>& call) const {
  for (const auto& [node, user] : nodes_) {
    if (node->sequence_nr() == kBeforeAnyNode) continue;
    std::erase_if(node->pre_hooks(),  // Of an earlier run.
                  [](const auto& hook) { return dynamic_cast<BeforeNodeHook*>(hook.get()); });
    node->add_pre_hook(std::make_unique<BeforeNodeHook>(call, node->sequence_nr()));
  }
}

void differentiate(const at::Tensor& loss, double scale) {
  // Each of autograd's queues runs its newest node first, but with a thread for each device there
  // would be several.
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&, threads = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(threads);
  });
  state.set_multithreading_enabled(false);
  const c10::AutoGradMode recording(true);
  (scale == 1 ? loss : loss.to(c10::kFloat).mul(scale)).backward();
}

bool is_in_graph(const at::Tensor& leaf) {
  return autograd::impl::try_get_grad_accumulator(leaf) != nullptr;
}

void take_gradients(const at::Tensor& leaf, std::function<void()> take) {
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
