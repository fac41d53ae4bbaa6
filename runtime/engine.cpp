// The public Engine: each call takes the lock, and hands over to the part whose job it is.
#include <cmath>
#include <utility>

#include "base/fail.hpp"
#include "runtime/runtime.hpp"

namespace zerort {
namespace {

void check_accumulating(const Runtime& runtime, std::string_view call) {
  if (runtime.step.gradients_finished())
    fail("{} came between finish_gradients() and apply() or discard()", call);
}

Timeline::Span hook_span(Runtime& runtime, std::size_t parameter) {
  runtime.scopes.carry_on();
  runtime.timeline().enter(Phase::backward);
  runtime.profiler.sample_activations();
  return {runtime.timeline(), Timeline::Kind::hook, runtime.job.model.parameters[parameter].name};
}

Timeline::Span opening_span(Runtime& runtime, std::optional<std::size_t> unit, bool backward) {
  runtime.timeline().enter(backward ? Phase::backward : Phase::forward);
  runtime.profiler.sample_activations();
  return {runtime.timeline(), backward ? Timeline::Kind::backward : Timeline::Kind::forward,
          unit ? std::string_view(runtime.job.model.units[*unit].name) : "the whole model"};
}

std::optional<double> first_half(Runtime& runtime, const StepOptions& options) {
  runtime.disk_failure.check();
  runtime.timeline().enter(Phase::reduce);
  runtime.profiler.sample_activations();
  runtime.monitors.end_micro_batch(runtime.clock, options.tokens);
  const bool boundary = runtime.step.end_micro_batch(options);
  runtime.timeline().enter(boundary ? Phase::update : Phase::forward);
  if (!boundary) return std::nullopt;
  runtime.time_accounts.charge(&TimeReport::norm);
  return runtime.step.agree_on_norm();
}

/// Updates the weights after the work on `stream`, or without one discards the step.
StepResult second_half(Runtime& runtime, std::optional<Stream> stream,
                       const PieceVisitor& rule = {}) {
  runtime.disk_failure.check();
  Monitors& monitors = runtime.monitors;
  // Before the update, since afterwards a meeting would have to wait for the streams.
  if (monitors.on() && runtime.step.gradients_finished()) {
    runtime.streams.drain();
    monitors.collect(runtime.connections.everyone());
  }
  const StepResult result = stream ? runtime.step.apply(*stream, rule) : runtime.step.discard();
  runtime.profiler.end_step();  // It is collective, so before the caller's log, which may throw.
  runtime.timeline().enter(Phase::forward);
  const TimeReport times = runtime.times();
  monitors.end_step(runtime.clock, result.grad_norm, runtime.optimizer.learning_rate(), times);
  runtime.training_log.step(result, !stream, runtime.clock.progress, times);
  return result;
}

}  // namespace

Engine::Engine(const World& world, const Config& config, const Model& model, EngineOptions options)
    : Engine(Runtime::start(world, config, model, std::move(options))) {}

Engine::Engine(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}

std::optional<std::int64_t> Engine::micro_batch() const {
  const Call call(Runtime::of(*this));
  return runtime_->clock.micro_batch();
}

void Engine::skip_micro_batch() {
  local_call(Runtime::of(*this), nullptr, [&](Runtime& runtime) {
    check_accumulating(runtime, "skip_micro_batch()");
    runtime.pass.check_nothing_given("skip_micro_batch()");
    runtime.clock.skip_micro_batch();
  });
}

std::int64_t Engine::samples() const {
  const Call call(Runtime::of(*this));
  return runtime_->clock.samples;
}

std::int64_t Engine::micro_batch_size() const {
  return Runtime::of(*this).job.batch.micro_batch_size;
}

std::int64_t Engine::micro_batches_per_step() const {
  return Runtime::of(*this).job.batch.micro_batches;
}

double Engine::loss_scale() const {
  const Call call(Runtime::of(*this));
  return runtime_->loss_scaler.scale();
}

Scope Engine::forward(const Unit& unit, Stream stream) { return open(&unit, false, stream); }

Scope Engine::backward(const Unit& unit, Stream stream) { return open(&unit, true, stream); }

Scope Engine::gather_all(Stream stream) { return open(nullptr, false, stream); }

Scope Engine::open(const Unit* unit, bool backward, Stream stream) {
  Scope scope;
  scope.backward_ = backward;
  scope.exceptions_ = std::uncaught_exceptions();
  scope.stream_ = stream;
  local_call(Runtime::of(*this), &TimeReport::reduce, [&](Runtime& runtime) {
    runtime.disk_failure.check();
    if (unit != nullptr) scope.unit_ = runtime.job.model.index_of(*unit);
    if (backward) check_accumulating(runtime, "a backward scope");
    runtime.scopes.carry_on();
    runtime.pass.advance();  // For scopes that were dropped, and so could not communicate.
  });
  local_call(Runtime::of(*this), &TimeReport::gather, [&](Runtime& runtime) {
    const Timeline::Span span = opening_span(runtime, scope.unit_, backward);
    runtime.scopes.open({scope.unit_, backward}, stream);
  });
  scope.runtime_ = runtime_;
  return scope;
}

ConstView Engine::weights(Parameter parameter) const {
  return local_call(Runtime::of(*this), nullptr, [&](Runtime& runtime) {
    runtime.disk_failure.check();
    return runtime.gatherer.view(runtime.job.model.index_of(parameter));
  });
}

std::int64_t Engine::version(Parameter parameter) const {
  return local_call(Runtime::of(*this), nullptr, [&](Runtime& runtime) {
    return runtime.gatherer.version(runtime.job.model.index_of(parameter));
  });
}

Gradient Engine::gradient(Parameter parameter, Fill fill, Stream stream) {
  Gradient loan;
  local_call(Runtime::of(*this), nullptr, [&](Runtime& runtime) {
    check_accumulating(runtime, "gradient()");
    loan.parameter_ = runtime.job.model.index_of(parameter);
    runtime.timeline().enter(Phase::backward);
    loan.data_ = runtime.pass.lend(loan.parameter_, fill, stream);
  });
  loan.runtime_ = runtime_;
  return loan;
}

void Engine::gradient_ready(Gradient gradient, Stream stream) {
  local_call(Runtime::of(*this), &TimeReport::reduce, [&](Runtime& runtime) {
    if (gradient.runtime_ != runtime_) fail("this Gradient is empty, or another engine's");
    check_accumulating(runtime, "gradient_ready()");
    const Timeline::Span span = hook_span(runtime, gradient.parameter_);
    runtime.pass.give_loan(gradient.parameter_, stream);
    gradient.runtime_.reset();
    runtime.pass.advance();
  });
}

void Engine::gradient_ready(Parameter parameter, const ConstView& gradient,
                            std::function<void()> release, Stream stream) {
  try {
    local_call(Runtime::of(*this), &TimeReport::reduce, [&](Runtime& runtime) {
      check_accumulating(runtime, "gradient_ready()");
      const std::size_t index = runtime.job.model.index_of(parameter);
      const Timeline::Span span = hook_span(runtime, index);
      runtime.pass.give(index, gradient, release, stream);
      runtime.pass.advance();
    });
  } catch (...) {
    if (release) release();
    throw;
  }
}

void Engine::gradient_unused(Parameter parameter) {
  local_call(Runtime::of(*this), &TimeReport::reduce, [&](Runtime& runtime) {
    check_accumulating(runtime, "gradient_unused()");
    runtime.pass.declare_unused(runtime.job.model.index_of(parameter));
    runtime.pass.advance();
  });
}

void Engine::expect_gradient(Parameter parameter, std::int64_t moves) {
  local_call(Runtime::of(*this), nullptr, [&](Runtime& runtime) {
    runtime.pass.expect(runtime.job.model.index_of(parameter), moves);
  });
}

void Engine::begin_backward() {
  local_call(Runtime::of(*this), &TimeReport::reduce, [&](Runtime& runtime) {
    check_accumulating(runtime, "begin_backward()");
    runtime.scopes.carry_on();
    runtime.profiler.sample_activations();
    runtime.scopes.begin_backward();
  });
}

void Engine::end_backward() {
  local_call(Runtime::of(*this), &TimeReport::reduce, [&](Runtime& runtime) {
    check_accumulating(runtime, "end_backward()");
    runtime.scopes.carry_on();
    runtime.scopes.end_backward();
  });
}

StepResult Engine::step(const StepOptions& options) {
  const Call call(Runtime::of(*this), &TimeReport::reduce);
  if (!first_half(*runtime_, options)) return {};
  runtime_->time_accounts.charge(&TimeReport::update);
  return second_half(*runtime_, options.stream);
}

std::optional<double> Engine::finish_gradients(const StepOptions& options) {
  const Call call(Runtime::of(*this), &TimeReport::reduce);
  return first_half(*runtime_, options);
}

StepResult Engine::apply(Stream stream) {
  const Call call(Runtime::of(*this), &TimeReport::update);
  runtime_->device().check_stream(stream);
  return second_half(*runtime_, stream);
}

StepResult Engine::apply_with(const PieceVisitor& update, Stream stream) {
  const Call call(Runtime::of(*this), &TimeReport::update);
  runtime_->device().check_stream(stream);
  if (!update) runtime_->failure.record("apply_with() was given no function");
  return second_half(*runtime_, stream, update);
}

StepResult Engine::discard() {
  const Call call(Runtime::of(*this), &TimeReport::update);
  return second_half(*runtime_, std::nullopt);
}

void Engine::fail_step(std::string_view cause) {
  const Call call(Runtime::of(*this));
  runtime_->failure.record(std::string(cause));
  if (!runtime_->step.gradients_finished()) runtime_->scopes.give_up();
}

void Engine::set_learning_rate(double lr) {
  local_call(Runtime::of(*this), nullptr, [&](Runtime& runtime) {
    if (!std::isfinite(lr) || lr < 0) {
      fail("the learning rate is {}; it must be a finite number, 0 or more", lr);
    }
    runtime.optimizer.counters.lr = lr;
    runtime.optimizer.counters.lr_is_from_loop = true;
  });
}

double Engine::learning_rate() const {
  const Call call(Runtime::of(*this));
  return runtime_->optimizer.learning_rate();
}

bool Engine::monitoring() const { return Runtime::of(*this).monitors.on(); }

void Engine::record_loss(double loss) {
  local_call(Runtime::of(*this), nullptr, [&](Runtime& runtime) {
    check_accumulating(runtime, "record_loss()");
    runtime.monitors.record_loss(loss);
  });
}

void Engine::record(std::string_view name, double value) {
  local_call(Runtime::of(*this), nullptr,
             [&](Runtime& runtime) { runtime.monitors.record(runtime.clock, name, value); });
}

void Engine::read(Parameter parameter, Field field, std::span<float> values) {
  const Call call(Runtime::of(*this));
  runtime_->settle();
  runtime_->whole_tensors.read(parameter, field, values);
}

void Engine::write(Parameter parameter, Field field, std::span<const float> values) {
  const Call call(Runtime::of(*this));
  runtime_->settle();
  runtime_->whole_tensors.write(parameter, field, values);
}

const World& Engine::data_group() const { return Runtime::of(*this).data_world; }

const World& Engine::tensor_group() const { return Runtime::of(*this).tensor_world; }

Progress Engine::progress() const {
  const Call call(Runtime::of(*this));
  return runtime_->clock.progress;
}

MemoryReport Engine::memory() const { return Runtime::of(*this).ledger.report(); }

TimeReport Engine::times() const {
  const Call call(Runtime::of(*this));
  return runtime_->times();
}

}  // namespace zerort
