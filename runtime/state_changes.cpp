// The Engine's calls that change what it trains, and that show the caller its state.
#include <algorithm>
#include <utility>

#include "base/fail.hpp"
#include "base/json_node.hpp"
#include "runtime/planning/fitting.hpp"
#include "runtime/runtime.hpp"

namespace zerort {
namespace {

constexpr std::size_t kMostStates = 64;
/// Leaves room for any run after it.
constexpr std::int64_t kMostCount = std::int64_t{1} << 53;

std::vector<std::size_t> indices_of(const ModelSpec& model, const std::vector<Parameter>& handles) {
  std::vector<std::size_t> indices(handles.size());
  std::ranges::transform(handles, indices.begin(), [&](auto each) { return model.index_of(each); });
  std::ranges::sort(indices);
  indices.erase(std::unique(indices.begin(), indices.end()), indices.end());
  return indices;
}

/// Collective. `check` throws for bad arguments, and otherwise describes those that all ranks must
/// give alike. Afterwards no rank is using its state or reading a peer's.
void agree_on_change(Runtime& engine, std::string_view call,
                     const std::function<std::vector<std::string>()>& check) {
  engine.settle();
  std::vector<std::string> lines;
  engine.connections.consensus().together(fmt::format("the call to {}", call), [&] {
    if (engine.step.position() != Step::Position::between_steps) {
      fail("{} came in the middle of a step; wait until step() has reported a boundary", call);
    }
    lines = check();
  });
  engine.connections.consensus().require_same(fmt::format("arguments to {}", call), lines);
}

void choose_buckets(Runtime& engine) {
  engine.job.plan.choose_buckets(engine.job.model);
  engine.pass.follow_plan();
}

/// Collective. `set(true)` changes the model, and `set(false)` changes it back. The old state stays
/// until the new one is complete, so that an error loses nothing.
void change_model(Runtime& engine, const std::function<void(bool)>& set,
                  std::span<const std::size_t> changed) {
  const Consensus consensus = engine.connections.consensus();
  const auto allocate = [&] {
    consensus.together("the allocation of optimizer state",
                       [&] { engine.allocate_for_training(); });
  };
  const std::int64_t held = engine.ledger.report().total.current_bytes -
                            (engine.device().is_host() ? 0 : engine.ledger.device_bytes());
  // Space on a disk that was given up might be another job's by the time it was wanted back.
  if (engine.job.sums != Medium::disk) engine.state.free_sums();
  const ModelState earlier = engine.state;
  set(true);
  try {
    fit_to_memory(engine.job, engine.connections.everyone(), engine.log,
                  engine.options.allocate != nullptr,
                  engine.device().free_bytes() + engine.ledger.device_bytes(),
                  HeldMemory{held, earlier.host_bytes_to_move()});
    choose_buckets(engine);
    consensus.together("the move of optimizer state", [&] {
      engine.state.adopt(earlier.laid_out_anew(changed, engine.job.sums, engine.allocator));
    });
    engine.disk_failure.confirm("the move of optimizer state");
    allocate();
  } catch (const CommunicationError&) {
    throw;
  } catch (const Error&) {
    engine.disk_failure.check();
    set(false);
    engine.job.sums = earlier.offload().sums;
    choose_buckets(engine);
    engine.state.adopt(earlier);
    allocate();
    throw;
  }
}

void set_frozen(Runtime& engine, const std::vector<Parameter>& parameters, bool frozen) {
  std::vector<ParameterSpec>& specs = engine.job.model.parameters;
  std::vector<std::size_t> changed;
  agree_on_change(engine, frozen ? "freeze()" : "unfreeze()", [&] {
    std::vector<std::string> shared;
    for (const std::size_t index : indices_of(engine.job.model, parameters)) {
      const ParameterSpec& spec = specs[index];
      if (spec.options.frozen == frozen) continue;
      if (is_integer_type(spec.type())) fail("'{}' has integers, and cannot be trained", spec.name);
      changed.push_back(index);
      if (!spec.local()) shared.push_back(fmt::format("'{}'", spec.name));
    }
    return shared;
  });
  const auto set = [&](bool done) {
    for (const std::size_t index : changed) specs[index].options.frozen = frozen == done;
  };
  change_model(engine, set, changed);
  for (const std::size_t index : changed) engine.optimizer.counters.parameter_updates[index] = 0;
}

void check_count(std::string_view name, std::int64_t count, std::int64_t most = kMostCount) {
  if (count < 0 || count > most) fail("{} is {}; it must be from 0 to {}", name, count, most);
}

void visit_all(Runtime& engine, const PieceVisitor& visitor, bool edits, Stream stream) {
  if (!visitor) fail("{}_pieces() was given no function", edits ? "edit" : "visit");
  engine.disk_failure.check();
  Device& device = engine.device();
  device.check_stream(stream);
  device.order(stream, engine.streams.reduce);
  engine.optimizer.visit(visitor, edits, engine.job.model.trainable_parameters(),
                         engine.streams.reduce);
  device.order(engine.streams.reduce, stream);
}

}  // namespace

void Engine::freeze(const std::vector<Parameter>& parameters) {
  const Call call(Runtime::of(*this));
  set_frozen(*runtime_, parameters, true);
}

void Engine::unfreeze(const std::vector<Parameter>& parameters) {
  const Call call(Runtime::of(*this));
  set_frozen(*runtime_, parameters, false);
}

bool Engine::frozen(Parameter parameter) const {
  return local_call(Runtime::of(*this), nullptr, [&](Runtime& runtime) {
    return runtime.job.model.parameters[runtime.job.model.index_of(parameter)].options.frozen;
  });
}

void Engine::set_group(const std::vector<Parameter>& parameters, const GroupSettings& settings) {
  local_call(Runtime::of(*this), nullptr, [&](Runtime& runtime) {
    runtime.optimizer.set_group(indices_of(runtime.job.model, parameters), settings);
  });
}

void Engine::set_progress(const Progress& progress) {
  const Call call(Runtime::of(*this));
  const std::int64_t size = runtime_->job.batch.micro_batch_size;
  agree_on_change(*runtime_, "set_progress()", [&]() -> std::vector<std::string> {
    check_count("Progress::steps", progress.steps);
    check_count("Progress::skipped_steps", progress.skipped_steps, progress.steps);
    check_count("Progress::micro_batches", progress.micro_batches, kMostCount / size);
    return {fmt::format("{} steps ({} skipped) and {} micro-batches", progress.steps,
                        progress.skipped_steps, progress.micro_batches)};
  });
  runtime_->clock.progress = progress;
  runtime_->clock.samples = progress.micro_batches * size;
  runtime_->optimizer.counters.updates = progress.steps - progress.skipped_steps;
}

std::int64_t Engine::updates(Parameter parameter) const {
  return local_call(Runtime::of(*this), nullptr, [&](Runtime& runtime) {
    return runtime.optimizer.counters.parameter_updates[runtime.job.model.index_of(parameter)];
  });
}

void Engine::set_updates(Parameter parameter, std::int64_t updates) {
  local_call(Runtime::of(*this), nullptr, [&](Runtime& runtime) {
    const std::size_t index = runtime.job.model.index_of(parameter);
    const ParameterSpec& spec = runtime.job.model.parameters[index];
    if (!spec.trainable()) fail("'{}' is frozen, and has no count of updates", spec.name);
    check_count(fmt::format("the count of updates of '{}'", spec.name), updates);
    runtime.optimizer.set_updates(index, updates);
  });
}

std::size_t Engine::add_state(std::string name) {
  const Call call(Runtime::of(*this));
  std::vector<std::string>& states = runtime_->job.model.states;
  agree_on_change(*runtime_, "add_state()", [&]() -> std::vector<std::string> {
    if (name.empty()) fail("a state needs a name");
    json_string(name);  // A checkpoint holds only UTF-8.
    if (std::ranges::count(states, name) > 0) fail("there is a state named '{}' already", name);
    if (states.size() == kMostStates) fail("an engine can have only {} states", kMostStates);
    return {fmt::format("'{}'", name)};
  });
  const auto set = [&](bool done) { done ? states.push_back(name) : states.pop_back(); };
  change_model(*runtime_, set, {});
  return states.size() - 1;
}

void Engine::visit_pieces(const PieceVisitor& visit, Stream stream) {
  local_call(Runtime::of(*this), &TimeReport::update,
             [&](Runtime& runtime) { visit_all(runtime, visit, false, stream); });
}

void Engine::edit_pieces(const PieceVisitor& edit, Stream stream) {
  const Call call(Runtime::of(*this), &TimeReport::update);
  agree_on_change(*runtime_, "edit_pieces()", [] { return std::vector<std::string>(); });
  Runtime& engine = *runtime_;
  const std::vector<std::size_t> edited = engine.job.model.trainable_parameters();
  const auto refresh = [&] {
    engine.gatherer.refresh(edited, engine.streams.reduce);
    engine.streams.drain();
  };
  try {
    engine.connections.consensus().together("the caller's edit",
                                            [&] { visit_all(engine, edit, true, stream); });
  } catch (const CommunicationError&) {
    throw;
  } catch (const Error&) {
    engine.disk_failure.confirm("the caller's edit");
    engine.optimizer.agree_on_copies(edited, engine.streams.reduce);
    refresh();
    throw;
  }
  engine.disk_failure.confirm("the caller's edit");
  refresh();
}

}  // namespace zerort
