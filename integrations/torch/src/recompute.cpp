// Activation checkpointing. The function's graph is recorded and then replaced by one node with the
// same sources, so weights and captured tensors get their gradients as if nothing were recomputed.
#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <mutex>
#include <type_traits>
#include <unordered_set>
#include <utility>
#include <vector>

#include "graph.hpp"
#include "thread_record.hpp"

namespace zerort {
namespace {

namespace autograd = torch::autograd;
using Recomputed = std::function<at::Tensor(const at::Tensor&)>;

/// The CPU's default generator, and a device's.
class RandomState {
 public:
  explicit RandomState(c10::Device device) {
    save(c10::kCPU);
    if (!device.is_cpu()) save(device);
  }

  void restore() {
    for (auto& [generator, state] : states_) {
      const std::lock_guard lock(generator.mutex());
      generator.set_state(state);
    }
  }

 private:
  void save(c10::Device device) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::lock_guard lock(generator.mutex());
    states_.emplace_back(generator, generator.get_state());
  }

  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

/// One run of the function, and the edges by which its graph reaches what was there before.
struct FunctionRun {
  FunctionRun(const Recomputed& function, const at::Tensor& input) : first(next_node_number()) {
    // A cast that autocast had kept would be inside one run's graph, and outside the other's.
    const auto restore = c10::make_scope_exit([cached = at::autocast::is_autocast_cache_enabled()] {
      at::autocast::set_autocast_cache_enabled(cached);
    });
    at::autocast::set_autocast_cache_enabled(false);
    output = function(input);
    if (!output.defined() || !made(output.grad_fn().get())) return;

    std::vector<autograd::Node*> pending{output.grad_fn().get()};
    std::unordered_set<const autograd::Node*> seen;
    while (!pending.empty()) {
      autograd::Node* node = pending.back();
      pending.pop_back();
      for (autograd::Edge& edge : node->next_edges()) {
        if (!made(edge.function.get())) {
          if (edge.is_valid()) exits.push_back(&edge);
        } else if (seen.insert(edge.function.get()).second) {
          pending.push_back(edge.function.get());
        }
      }
    }
  }

  bool made(const autograd::Node* node) const {
    return node != nullptr && node->thread_id() == thread_number() &&
           node->sequence_nr() >= first && node->sequence_nr() < next_node_number();
  }

  std::uint64_t first;
  at::Tensor output;
  std::vector<autograd::Edge*> exits;
};

/// A leaf of no size in memory, which takes the same gradients as `source`.
at::Tensor stand_in_for(const autograd::Edge& source) {
  const autograd::InputMetadata& taken = source.function->input_metadata(source.input_nr);
  return at::empty({}, at::dtype(taken.dtype()).device(taken.device()))
      .expand_symint(taken.shape_as_dim_vector())
      .detach()
      .requires_grad_();
}

class Recomputation final : public autograd::Node {
 public:
  Recomputation(std::uint64_t number, Recomputed function, const at::Tensor& input)
      : Node(number),
        function_(std::move(function)),
        device_(input.device()),
        random_(device_),
        input_(input, /*is_output=*/false) {}

  void add_source(const autograd::Edge& source) {
    if (index_of(source) < num_outputs()) return;
    sources_.push_back(source);
    add_next_edge(source);
    if (const auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(source.function.get())) {
      leaves_.emplace_back(leaf->variable, /*is_output=*/false);
    }
  }

  std::string name() const override { return "zerort::recompute"; }

  void release_variables() override {
    input_.reset_data();
    function_ = nullptr;
    sources_.clear();  // Or a long graph's destructors would nest as deep as it is.
  }

 private:
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    autograd::variable_list results(num_outputs());
    if (!gradients[0].defined()) return results;
    const FunctionRun run = run_again();

    // Cut off from its sources, or autograd would follow one to another that it depends on.
    autograd::variable_list stand_ins;
    for (const autograd::Edge& source : sources_) stand_ins.push_back(stand_in_for(source));
    std::vector<std::pair<autograd::Edge*, std::size_t>> cuts;
    const auto rejoin = c10::make_scope_exit([&] {  // For the graph that create_graph makes.
      for (const auto& [edge, source] : cuts) *edge = sources_[source];
    });
    for (autograd::Edge* edge : run.exits) {
      cuts.emplace_back(edge, index_of(*edge));
      *edge = autograd::impl::gradient_edge(stand_ins[cuts.back().second]);
    }

    std::vector<std::size_t> sources;
    autograd::variable_list wanted;
    for (std::size_t source = 0; source < num_outputs(); ++source) {
      if (!task_should_compute_output(source)) continue;
      sources.push_back(source);
      wanted.push_back(stand_ins[source]);
    }
    if (wanted.empty()) return results;
    autograd::variable_list found =
        autograd::grad({run.output}, wanted, gradients, std::nullopt,
                       /*create_graph=*/c10::GradMode::is_enabled(), /*allow_unused=*/true);
    for (std::size_t i = 0; i < sources.size(); ++i) results[sources[i]] = std::move(found[i]);
    return results;
  }

  FunctionRun run_again() {
    // Each of these throws if its tensor has changed since the first run.
    const at::Tensor input = input_.unpack();
    for (const autograd::SavedVariable& leaf : leaves_) leaf.unpack();

    const auto go_on =
        c10::make_scope_exit([now = RandomState(device_)]() mutable { now.restore(); });
    random_.restore();
    const at::ThreadLocalStateGuard as_before(modes_);
    FunctionRun run(function_, input);
    std::unordered_set<std::size_t> sources;
    for (const autograd::Edge* edge : run.exits) sources.insert(index_of(*edge));
    if (sources.size() != num_outputs() || sources.contains(num_outputs())) {
      throw InputError(
          "the function given to recompute() used other tensors when it ran again; it must capture "
          "by value whatever changes before the backward pass, and no parameter may be frozen or "
          "unfrozen until then");
    }
    return run;
  }

  std::size_t index_of(const autograd::Edge& source) const {
    return std::ranges::find(sources_, source) - sources_.begin();
  }

  /// Its edges, which are cut while a recomputation around this one runs.
  std::vector<autograd::Edge> sources_;
  Recomputed function_;
  c10::Device device_;
  RandomState random_;
  at::ThreadLocalState modes_;  // Autocast's among them.
  autograd::SavedVariable input_;
  std::vector<autograd::SavedVariable> leaves_;
};

/// LibTorch has changed the kind of pointer that owns a node.
template <class Node, class... Arguments>
auto make_node(const Arguments&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(arguments...);
  } else {
    return std::make_shared<Node>(arguments...);
  }
}

}  // namespace

at::Tensor recompute(const std::function<at::Tensor(const at::Tensor&)>& function,
                     const at::Tensor& input) {
  if (!function || !input.defined()) throw InputError("recompute() needs a function and an input");
  if (!c10::GradMode::is_enabled()) return function(input);

  const std::uint64_t number = at::sequence_number::get_and_increment();
  const auto node = make_node<Recomputation>(number, function, input);
  TorchThreadRecord& thread = TorchThreadRecord::current();
  const std::uint64_t start = thread.tick();
  const FunctionRun run(function, input);
  thread.merge_visits(start, number);
  if (run.exits.empty()) return run.output;

  for (const autograd::Edge* edge : run.exits) node->add_source(*edge);
  at::Tensor result = run.output.detach();
  autograd::create_gradient_edge(result, node);
  return result;
}

}  // namespace zerort
