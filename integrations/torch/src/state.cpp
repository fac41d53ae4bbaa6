#include "state.hpp"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <utility>

#include "backward.hpp"
#include "buffers.hpp"
#include "generation.hpp"
#include "intake.hpp"
#include "tensors.hpp"
#include "thread_record.hpp"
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
  if (sharded && std::ranges::none_of(declared.units, &TorchDeclaration::Members::module)) {
    warn(
        "no submodule is a TorchUnit, so stage 3 keeps all weights gathered, and saves no memory "
        "over stage 2");
  }
  if (declared.rounded.empty()) return;
  warn("these buffers were rounded to their parameters' type: '" +
       c10::Join("', '", declared.rounded) +
       "'. To keep them whole, set data_types.buffer_dtype to fp32");
}

}  // namespace

std::shared_ptr<TorchState> TorchState::start(const World& world, const Config& config,
                                              torch::nn::Module& module, TorchOptions options) {
  const c10::Device holder = device_of(module);
  std::optional<DeviceKind>& kind = options.engine.device;
  if (!kind) kind = holder.is_cuda() ? DeviceKind::cuda : config.device();
  const c10::Device device = select_device(world, holder, *kind);

  TorchDeclaration declared(module, options, config, device);
  Engine engine(world, config, declared.model, options.engine);
  const Warn warn = warnings_of(options.engine);
  if (world.rank() == 0) warn_of_declaration(declared, config.stage() == 3, warn);
  auto state = std::make_shared<TorchState>(device, config.stage(), std::move(declared),
                                            std::move(engine), warn);
  state->attach();
  share_cores(world);
  return state;
}

TorchState::TorchState(c10::Device device, int stage, TorchDeclaration declared, Engine engine,
                       Warn warn)
    : device_(device),
      stage_(stage),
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

void TorchState::attach() {
  const bool sharded = stage_ == 3;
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
    watch_uses(weight.tensor(), [this, &weight] { note_use(weight); });
    take_gradients(weight.tensor(), [this, &weight] { note_gradient(weight); });
  }
  guard_aliases(declared_.weights, former, warn_);
  for (std::size_t unit = 0; unit < declared_.units.size(); ++unit) {
    const TorchDeclaration::Members& members = declared_.units[unit];
    if (stands(members)) {
      for (const std::size_t index : members.weights) {
        TorchWeight& weight = declared_.weights[index];
        weight.show(standing_[unit]);
        if (!sharded) continue;
        outside_.insert(&weight);
        engine_.expect_gradient(weight.handle(), 0);
      }
    } else {
      members.module->trainer_ = weak_from_this();
      members.module->index_ = unit;
    }
  }
}

TorchScope TorchState::gather(std::optional<std::size_t> unit) {
  const auto scope = [&](std::shared_ptr<BoundScope> bound) {
    return TorchScope(std::make_unique<TorchScope::Open>(shared_from_this(), std::move(bound)));
  };
  const Stream stream = current_stream(device_);
  // This rank may be running alone, and the engine learns its prefetch order from what is opened.
  if (declared_.whole_model_scopes > 0) return unit ? TorchScope() : scope(open({}, false, stream));

  TorchThreadRecord& thread = TorchThreadRecord::current();
  if (unit && generation_ != nullptr) return scope(generation_->gather(*unit));
  if (thread.generating != nullptr && stage_ == 3) {
    throw InputError(
        "within generate(), ranks gather only that trainer's units, one at a time; call "
        "gather_all() before it for anything else");
  }
  if (!unit) return scope(open({}, false, stream));
  // A recomputation, which not every rank runs. The backward pass has opened its units on all.
  if (!thread.rewinder.expired() && declared_.units[*unit].scopes > 0) return {};

  thread.join(*this);
  round();  // So that the visit is not taken for the last round's.
  TorchScope opened = scope(open(unit, false, stream));
  opened.open_->visit = tape_.enter(*unit, stream, c10::GradMode::is_enabled());
  return opened;
}

std::shared_ptr<BoundScope> TorchState::open(std::optional<std::size_t> unit, bool backward,
                                             Stream stream) {
  if (!unit) return std::make_shared<BoundScope>(declared_, unit, engine_.gather_all(stream));
  const Unit& opened = declared_.units[*unit].unit;
  return std::make_shared<BoundScope>(
      declared_, unit,
      backward ? engine_.backward(opened, stream) : engine_.forward(opened, stream));
}

void TorchState::generate(const std::function<void()>& body) {
  const c10::AutoGradMode recording(false);
  if (stage_ < 3 || declared_.whole_model_scopes > 0) return body();
  TorchThreadRecord& thread = TorchThreadRecord::current();
  if (thread.generating != nullptr) {
    throw InputError("generate() was called within generate(); hold one module with gather_all()");
  }
  TorchGeneration generation(*this);
  generation_ = &generation;
  thread.generating = this;
  const auto leave = c10::make_scope_exit([&] {
    generation_ = nullptr;
    thread.generating = nullptr;
  });
  try {
    body();
  } catch (const CommunicationError&) {
    throw;
  } catch (...) {
    generation.finish();
    throw;
  }
  generation.finish();
}

TorchState::Round& TorchState::round() {
  const std::int64_t number = engine_.progress().micro_batches;
  if (round_.number == number) return round_;
  // The engine has played the backward pass that this rank's peers ran.
  if (!round_.backward) tape_.stop_waiting();
  return round_ = {.number = number};
}

void TorchState::note_use(TorchWeight& weight) {
  if (generation_ != nullptr) return;
  if (!c10::GradMode::is_enabled()) return weight.note_unrecorded_use();
  if (TorchThreadRecord::current().rewinder.expired()) round().forward = true;
  weight.note_use(engine_.version(weight.handle()));
}

void TorchState::note_gradient(TorchWeight& weight) {
  if (intake != nullptr) return intake->receive(weight);
  weight.tensor().mutable_grad().reset();
  const std::shared_ptr<TorchRewinder> rewinder = TorchThreadRecord::current().rewinder.lock();
  if (rewinder && rewinder->has_takers()) return;  // The loss is another trainer's.
  throw InputError("'" + weight.name() + "' got a gradient from loss.backward(); call " +
                   "TorchTrainer::backward(loss) in its place");
}

void TorchState::check_module() {
  for (TorchWeight& weight : declared_.weights) {
    weight.check_untouched(engine_.frozen(weight.handle()));
  }
  for (const std::string& name : declared_.registry->compare()) {
    if (latecomers_.insert(name).second) warn_(describe_latecomer(name));
  }
}

bool TorchState::lacks_step(const TorchGraph& graph) {
  return round().backward && round_.forward && graph.range().end > *round_.backward;
}

void TorchState::refuse_backward(const std::string& cause) {
  tape_.stop_waiting();
  engine_.fail_step(cause);
}

bool TorchState::start_backward(const TorchGraph& graph) {
  // This may be a handler's way to give no gradient, which its peers know nothing of.
  if (round().failed && graph.range().end == 0) return false;
  round_.backward = next_node_number();
  round_.forward = false;
  return true;
}

void TorchState::fail_backward(const std::string& cause) {
  round_.failed = true;
  engine_.fail_step(cause);
}

void TorchState::fail_if_unfinished() {
  if (const std::optional<std::string> cause = round().refusal) {
    run_backward({}, std::array{this});
    engine_.fail_step(*cause);
  } else if (!round_.backward && round_.interrupted) {
    // The tape has only the start of the pass, so the rest is left to the engine.
    engine_.fail_step("an exception left a TorchUnit's forward pass");
  }
}

StepResult TorchState::step(StepOptions options) {
  if (generation_ != nullptr) throw InputError("step() was called within generate()");
  if (options.stream == Stream{}) options.stream = current_stream(device_);
  fail_if_unfinished();
  // A loop may do this on purpose, and nothing tells it from one that has caught an exception.
  const bool lacks_backward = round_.forward && !round_.backward && engine_.micro_batch();
  const StepResult result = engine_.step(options);
  if (lacks_backward && !std::exchange(warned_of_no_backward_, true)) {
    warn_(
        "step() followed a forward pass with no backward(), so this rank gave no gradient. Call "
        "backward({}) if that is meant, and Engine::fail_step() if the pass threw");
  }
  for (TorchWeight& weight : declared_.weights) weight.note_step(engine_.version(weight.handle()));
  return result;
}

void TorchState::set_frozen(const std::vector<at::Tensor>& parameters, bool frozen) {
  std::map<const c10::TensorImpl*, Parameter> known;
  for (const TorchWeight& weight : declared_.weights) {
    known[weight.tensor().unsafeGetTensorImpl()] = weight.handle();
  }
  std::vector<Parameter> handles;
  for (const at::Tensor& tensor : parameters) {
    const auto found = known.find(tensor.unsafeGetTensorImpl());
    if (found != known.end()) handles.push_back(found->second);
  }
  std::int64_t strangers[] = {std::ssize(parameters) - std::ssize(handles)};
  engine_.data_group().all_reduce(strangers);
  engine_.tensor_group().all_reduce(strangers);
  if (strangers[0] > 0) {
    throw InputError(std::string(frozen ? "freeze" : "unfreeze") +
                     "() was given a tensor that is no parameter of this trainer's module");
  }
  frozen ? engine().freeze(handles) : engine().unfreeze(handles);
  for (TorchWeight& weight : declared_.weights) weight.set_frozen(engine_.frozen(weight.handle()));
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

}  // namespace zerort
