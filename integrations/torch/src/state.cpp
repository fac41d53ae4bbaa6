#include "state.hpp"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cstdio>
#include <list>
#include <utility>

#include "buffers.hpp"
#include "graph.hpp"
#include "tensors.hpp"
#include "threads.hpp"

namespace zerort {
namespace {

TorchState::Warn warnings_of(const EngineOptions& options) {
  return [log = options.log](const std::string& warning) {
    if (log) return log(LogLevel::warning, warning);
    std::fprintf(stderr, "zerort: warning: %s\n", warning.c_str());
  };
}

void warn_of_declaration(const TorchDeclaration& declared, bool sharded,
                         const TorchState::Warn& warn) {
  if (sharded && declared.units.size() == 1 && !declared.units[0].module) {
    warn(
        "no submodule is a TorchUnit, so stage 3 keeps all weights gathered, and saves no memory "
        "over stage 2");
  }
  if (declared.rounded.empty()) return;
  warn("these buffers were rounded to their parameters' type: '" +
       c10::Join("', '", declared.rounded) +
       "'. To keep them whole, set data_types.buffer_dtype to fp32");
}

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

}  // namespace

/// Plays a tape backwards: leaving a unit opens its scope again, and entering it closes that.
class TorchState::Rewinder {
 public:
  explicit Rewinder(TorchState& state)
      : state_(state),
        tape_(std::exchange(state.round().tape, {})),
        visits_left_(state.declared_.units.size()),
        open_(state.declared_.units.size()) {
    for (const Crossing& crossing : tape_) visits_left_[crossing.unit] += crossing.entered ? 0 : 1;
  }

  bool done() const { return tape_.empty(); }

  /// How many of the engine's moves come before `node` runs.
  std::int64_t moves_before(std::uint64_t node) const {
    std::int64_t moves = 0;
    std::vector<int> open(open_.size());
    for (auto last = tape_.rbegin(); last != tape_.rend() && last->node > node; ++last) {
      if (last->entered && open[last->unit] == 0) continue;
      open[last->unit] += last->entered ? -1 : 1;
      if (state_.declared_.units[last->unit].shared) ++moves;
    }
    return moves;
  }

  void begin() {
    if (!std::exchange(begun_, true)) state_.engine_.begin_backward();
  }

  void finish() {
    begin();
    rewind_to(std::nullopt);
    state_.engine_.end_backward();
  }

  /// Undoes every crossing that came after `node`, or with none, every crossing.
  void rewind_to(std::optional<std::uint64_t> node) {
    while (!done() && (!node || tape_.back().node > *node)) {
      const Crossing crossing = tape_.back();
      tape_.pop_back();  // First, so that one that throws is not undone twice.
      undo(crossing);
    }
  }

 private:
  void undo(const Crossing& crossing) {
    std::list<BoundScope>& open = open_[crossing.unit];
    if (!crossing.entered) {
      // Closing a backward scope ends the unit's gradients, so only the earliest visit gets one.
      const bool earliest = --visits_left_[crossing.unit] == 0;
      const Unit& unit = state_.declared_.units[crossing.unit].unit;
      Engine& engine = state_.engine_;
      open.emplace_back(state_.declared_, crossing.unit,
                        earliest ? engine.backward(unit, crossing.stream)
                                 : engine.forward(unit, crossing.stream));
    } else if (!open.empty()) {  // Otherwise the forward pass's own scope is still open.
      open.front().close();
      open.pop_front();
    }
  }

  TorchState& state_;
  std::vector<Crossing> tape_;
  std::vector<int> visits_left_;             // By unit.
  std::vector<std::list<BoundScope>> open_;  // By unit.
  bool begun_ = false;
};

std::shared_ptr<TorchState> TorchState::start(const World& world, const Config& config,
                                              torch::nn::Module& module, TorchOptions options) {
  const c10::Device holder = device_of(module);
  std::optional<DeviceKind>& kind = options.engine.device;
  if (!kind) kind = holder.is_cuda() ? DeviceKind::cuda : config.device();
  const c10::Device device = select_device(world, holder, *kind);

  TorchDeclaration declared(module, options, config, device);
  Engine engine(world, config, declared.model, options.engine);
  const bool sharded = config.stage() == 3;
  const Warn warn = warnings_of(options.engine);
  if (world.rank() == 0) warn_of_declaration(declared, sharded, warn);
  auto state = std::make_shared<TorchState>(device, std::move(declared), std::move(engine), warn);
  state->attach(sharded);
  share_cores(world);
  return state;
}

TorchState::TorchState(c10::Device device, TorchDeclaration declared, Engine engine, Warn warn)
    : device_(device),
      declared_(std::move(declared)),
      engine_(std::move(engine)),
      warn_(std::move(warn)) {}

TorchState::~TorchState() {
  for (TorchWeight& weight : declared_.weights) {
    stop_taking_gradients(weight.tensor());
    stop_watching_uses(weight.tensor());
    weight.detach();
  }
}

void TorchState::attach(bool sharded) {
  const auto stands = [&](const auto& members) { return !sharded || members.module == nullptr; };
  // First all that can fail, while the module is still untouched.
  for (const TorchDeclaration::Members& members : declared_.units) {
    standing_.push_back(stands(members) ? engine_.forward(members.unit, current_stream(device_))
                                        : Scope());
  }
  broadcast_buffers(engine_.data_group(), declared_.buffers);
  for (const auto& buffer : std::exchange(declared_.buffers, {}))
    buffer.tensor.set_data(buffer.values);
  std::vector<at::Tensor> former;
  for (TorchWeight& weight : declared_.weights) {
    former.push_back(weight.tensor().variable_data());
    weight.attach(device_, engine_.version(weight.handle()));
    watch_uses(weight.tensor(), [this, &weight] {
      round().forward = true;
      weight.note_use(engine_.version(weight.handle()));
    });
    take_gradients(weight.tensor(),
                   [this, &weight](const at::Tensor& gradient) { hand_over(weight, gradient); });
  }
  guard_aliases(declared_.weights, former, warn_);
  for (std::size_t unit = 0; unit < declared_.units.size(); ++unit) {
    const TorchDeclaration::Members& members = declared_.units[unit];
    if (stands(members)) {
      for (const std::size_t index : members.weights) {
        TorchWeight& weight = declared_.weights[index];
        weight.show(standing_[unit]);
        if (!sharded || weight.frozen()) continue;
        outside_.insert(index);
        engine_.expect_gradient(weight.handle(), 0);
      }
    } else {
      members.module->trainer_ = weak_from_this();
      members.module->index_ = unit;
    }
  }
}

TorchScope TorchState::gather(std::optional<std::size_t> unit) {
  // This rank may be running alone, and the engine learns its prefetch order from what is opened.
  if (unit && whole_model_scopes_ > 0) return {};
  return TorchScope(
      std::make_unique<TorchScope::Open>(shared_from_this(), unit, current_stream(device_)));
}

TorchState::Round& TorchState::round() {
  const std::int64_t number = engine_.progress().micro_batches;
  if (round_.number != number) round_ = {.number = number};
  return round_;
}

void TorchState::check_module() {
  for (TorchWeight& weight : declared_.weights) weight.check_untouched();
  for (const std::string& name : declared_.registry->compare()) {
    if (latecomers_.insert(name).second) warn_(describe_latecomer(name));
  }
}

void TorchState::backward(const at::Tensor& loss) {
  const bool contributes = loss.defined() && engine_.micro_batch();
  round().refusal = contributes ? fault_of(loss) : std::nullopt;
  if (round_.refusal) throw InputError(*round_.refusal);

  if (std::exchange(round_.backward, true)) {
    round_.tape.clear();
    if (!contributes) return;
    const std::string cause =
        "the module was given a second gradient in one micro-batch; add the losses, or call step() "
        "after each backward()";
    engine_.fail_step(cause);
    throw InputError(cause);
  }
  Rewinder rewinder(*this);
  try {
    check_module();
    if (contributes) run_autograd(loss, rewinder);
  } catch (const CommunicationError&) {
    throw;  // No peer is left to keep in step with.
  } catch (...) {
    engine_.fail_step("the backward pass failed: " + describe_current_exception());
    rewinder.finish();
    throw;
  }
  rewinder.finish();
}

void TorchState::run_autograd(const at::Tensor& loss, Rewinder& rewinder) {
  const c10::AutoGradMode recording(true);
  const TorchGraph graph(loss, engine_.loss_scale());
  for (TorchWeight& weight : declared_.weights) {
    weight.note_backward(engine_.version(weight.handle()), graph.range());
  }
  for (const std::size_t index : outside_) {
    const TorchWeight& weight = declared_.weights[index];
    const std::optional<std::uint64_t> use = graph.first_use(weight.tensor());
    engine_.expect_gradient(weight.handle(), use ? rewinder.moves_before(*use) : 0);
  }
  rewinder.begin();
  // Or else the gradients that follow them in the plan would be held until the pass ends.
  for (const TorchWeight& weight : declared_.weights) {
    if (!weight.frozen() && !graph.first_use(weight.tensor())) {
      engine_.gradient_unused(weight.handle());
    }
  }

  in_backward_ = true;
  const auto leave = c10::make_scope_exit([this] { in_backward_ = false; });
  if (rewinder.done()) return graph.backward(nullptr);
  graph.backward([&](std::uint64_t node) { rewinder.rewind_to(node); });
}

void TorchState::hand_over(const TorchWeight& weight, const at::Tensor& gradient) {
  if (!in_backward_) {
    throw InputError("'" + weight.name() + "' got a gradient from loss.backward(); call " +
                     "TorchTrainer::backward(loss) in its place");
  }
  at::Tensor dense = gradient.to_dense().contiguous();
  const View view = view_of(dense);
  engine_.gradient_ready(
      weight.handle(), view, [held = std::move(dense)]() mutable { held.reset(); },
      current_stream(device_));
}

void TorchState::fail_if_unfinished() {
  if (round().refusal) {
    engine_.fail_step(*std::exchange(round_.refusal, std::nullopt));
    Rewinder(*this).finish();
  } else if (!round_.backward &&
             (!round_.tape.empty() || (round_.forward && engine_.micro_batch()))) {
    // The tape may be only the start of the pass, so the rest is left to the engine.
    engine_.fail_step(
        "a forward pass was not followed by TorchTrainer::backward(); did it throw? To give no "
        "gradient on purpose, call backward({})");
  }
}

StepResult TorchState::step(StepOptions options) {
  if (options.stream == Stream{}) options.stream = current_stream(device_);
  fail_if_unfinished();
  const StepResult result = engine_.step(options);
  for (TorchWeight& weight : declared_.weights) weight.note_step(engine_.version(weight.handle()));
  return result;
}

Engine& TorchState::engine() {
  // The program may be about to end the step there.
  if (round_.refusal) engine_.fail_step(*std::exchange(round_.refusal, std::nullopt));
  return engine_;
}

Parameter TorchState::parameter(const std::string& name) const {
  const auto found = declared_.handles.find(name);
  if (found != declared_.handles.end()) return found->second;
  throw InputError("the module has no parameter named '" + name + "'");
}

TorchState::BoundScope::BoundScope(TorchDeclaration& declared, std::optional<std::size_t> unit,
                                   Scope scope)
    : scope_(std::move(scope)) {
  if (unit) {
    for (const std::size_t index : declared.units[*unit].weights) {
      weights_.push_back(&declared.weights[index]);
    }
  } else {
    for (TorchWeight& weight : declared.weights) weights_.push_back(&weight);
  }
  for (TorchWeight* weight : weights_) weight->show(scope_);
}

TorchState::BoundScope::~BoundScope() {
  for (TorchWeight* weight : weights_) weight->hide();
}

TorchScope::Open::Open(std::shared_ptr<TorchState> owner, std::optional<std::size_t> gathered,
                       Stream used)
    : state(std::move(owner)),
      unit(gathered),
      stream(used),
      taped(unit && c10::GradMode::is_enabled()),
      bound(state->declared_, unit,
            unit ? state->engine_.forward(state->declared_.units[*unit].unit, stream)
                 : state->engine_.gather_all(stream)) {
  if (!unit) ++state->whole_model_scopes_;
  if (taped) state->round().tape.push_back({*unit, true, next_node_number(), stream});
}

TorchScope::Open::~Open() {
  if (!unit) --state->whole_model_scopes_;
  // An empty tape has been rewound or dropped since this scope opened.
  if (taped && !state->round_.tape.empty()) {
    state->round_.tape.push_back({*unit, false, next_node_number(), stream});
  }
}

}  // namespace zerort
