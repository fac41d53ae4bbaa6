#include "runtime/gradient_buffers.hpp"

#include <utility>

namespace zerort {

// What the caller's code throws must not unwind through a reduction that peers are counting on.
template <class Callback>
void GradientBuffers::call_back(const Callback& callback) {
  try {
    callback();
  } catch (...) {
    context_.defer(std::current_exception());
  }
}

GradientBuffers::GradientBuffers(Context& context)
    : context_(context),
      // Below stage 2 no peer reads them.
      pool_(context.device(), context.plan.sharding().gradients
                                  ? context.shared_memory("gradient buffers")
                                  : context.device_memory("gradient buffers")),
      slots_(context.model.parameters.size()) {}

GradientBuffers::~GradientBuffers() {
  for (const Slot& slot : slots_) {
    if (slot.release) call_back(slot.release);
  }
}

void* GradientBuffers::lend(std::size_t parameter, Fill fill, Stream stream) {
  const std::int64_t bytes = bytes_for(parameter);
  Slot& slot = slots_[parameter];
  context_.device().check_stream(stream);
  slot.loan = pool_.acquire(bytes, stream);
  slot.stream = stream;
  context_.ledger.live_gradients().add(bytes);
  if (fill == Fill::zeros) context_.device().zero(slot.loan, bytes, stream);
  return slot.loan;
}

void GradientBuffers::take_back(std::size_t parameter) {
  Slot& slot = slots_[parameter];
  context_.ledger.live_gradients().add(-bytes_for(parameter));
  pool_.release(std::exchange(slot.loan, nullptr), bytes_for(parameter),
                context_.device().record(slot.stream));
}

void GradientBuffers::hold_loan(std::size_t parameter, Stream stream) {
  context_.device().check_stream(stream);
  start_holding(parameter, slots_[parameter].loan, stream);
}

void GradientBuffers::hold(std::size_t parameter, const void* data, std::function<void()> release,
                           Stream stream) {
  start_holding(parameter, data, stream);
  slots_[parameter].release = std::move(release);
  context_.ledger.live_gradients().add(bytes_for(parameter));
}

void GradientBuffers::read_last(std::size_t parameter) {
  if (slots_[parameter].holding) just_read_.push_back(parameter);
}

void GradientBuffers::release_read(std::size_t keep) {
  Device& device = context_.device();
  if (!just_read_.empty()) {
    in_flight_.push_back({std::exchange(just_read_, {}), device.record(context_.reduce_stream)});
  }
  for (; in_flight_.size() > keep; in_flight_.pop_front()) {
    const Batch& batch = in_flight_.front();
    std::optional<Stream> waited;
    for (const std::size_t parameter : batch.parameters) {
      const Stream stream = slots_[parameter].stream;
      if (std::exchange(waited, stream) != stream) device.wait(stream, batch.read);
      release(parameter, batch.read);
    }
  }
}

std::int64_t GradientBuffers::bytes_for(std::size_t parameter) const {
  const ParameterSpec& spec = context_.model.parameters[parameter];
  return bytes_of(spec.type(), spec.elements());
}

void GradientBuffers::start_holding(std::size_t parameter, const void* data, Stream stream) {
  context_.device().order(stream, context_.reduce_stream);
  Slot& slot = slots_[parameter];
  slot.held = data;
  slot.holding = true;
  slot.stream = stream;
  notify(parameter, GradientEvent::ready);
}

void GradientBuffers::release(std::size_t parameter, const Event& read) {
  const Slot slot = std::exchange(slots_[parameter], {});
  context_.ledger.live_gradients().add(-bytes_for(parameter));
  if (slot.loan != nullptr) pool_.release(slot.loan, bytes_for(parameter), read);
  if (slot.release) call_back(slot.release);
  notify(parameter, GradientEvent::released);
}

void GradientBuffers::notify(std::size_t parameter, GradientEvent event) {
  const auto& observe = context_.options.observe;
  if (observe) call_back([&] { observe(context_.model.handle(parameter), event); });
}

}  // namespace zerort
