#include "runtime/gradients/backward_pass.hpp"

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include "base/fail.hpp"

namespace zerort {

void* BackwardPass::lend(std::size_t parameter, Fill fill, Stream stream) {
  check_awaited(parameter);
  check_not_lent(parameter);
  void* data = parts_.buffers.lend(parameter, fill, stream);
  entries_[parameter].lent = true;
  entries_[parameter].exceptions = std::uncaught_exceptions();
  return data;
}

void BackwardPass::drop_loan(std::size_t parameter) {
  entries_[parameter].lent = false;
  if (std::uncaught_exceptions() > entries_[parameter].exceptions) {
    parts_.failure.record(fmt::format("an exception dropped the gradient of '{}'",
                                      parts_.job.model.parameters[parameter].name));
  }
  parts_.buffers.take_back(parameter);
}

void BackwardPass::give_loan(std::size_t parameter, Stream stream) {
  check_awaited(parameter);
  check_not_idle(parameter);
  parts_.buffers.hold_loan(parameter, stream);
  entries_[parameter].lent = false;
  settle(parameter, Status::given);
}

void BackwardPass::give(std::size_t parameter, const ConstView& gradient,
                        std::function<void()>& release, Stream stream) {
  check_awaited(parameter);
  check_not_lent(parameter);
  check_not_idle(parameter);
  const ParameterSpec& spec = parts_.job.model.parameters[parameter];
  const bool flat = gradient.shape() == Shape{spec.elements()};
  if ((gradient.shape() != spec.shape && !flat) || gradient.type() != spec.type() ||
      gradient.device() != parts_.streams.device.kind()) {
    fail("the gradient of '{}' is {} {} on {}; it must be {} {} on {}", spec.name,
         gradient.shape().to_string(), name_of(gradient.type()), name_of(gradient.device()),
         spec.shape.to_string(), name_of(spec.type()), name_of(parts_.streams.device.kind()));
  }
  try {
    parts_.streams.device.check_stream(stream);
    if (spec.elements() > 0) parts_.streams.device.check_address(gradient.address());
  } catch (const InputError& error) {
    fail("the gradient of '{}' cannot be used: {}", spec.name, error.what());
  }
  parts_.buffers.hold(parameter, gradient.address(), std::exchange(release, nullptr), stream);
  settle(parameter, Status::given);
}

void BackwardPass::declare_unused(std::size_t parameter) {
  const ParameterSpec& spec = parts_.job.model.parameters[parameter];
  if (entries_[parameter].status == Status::given) {
    fail("'{}' was declared unused after it had been given a gradient", spec.name);
  }
  check_not_lent(parameter);
  if (entries_[parameter].status == Status::awaited) settle(parameter, Status::missing);
}

void BackwardPass::check_nothing_given(std::string_view call) const {
  const auto given = std::ranges::find(entries_, true, &Entry::given);
  if (given == entries_.end()) return;
  fail("{} came after the gradient of '{}'", call,
       parts_.job.model.parameters[given - entries_.begin()].name);
}

void BackwardPass::expect(std::size_t parameter, std::int64_t moves) {
  if (moves < 0) {
    fail("the gradient of '{}' is expected within {} moves; that must be 0 or more",
         parts_.job.model.parameters[parameter].name, moves);
  }
  if (parts_.job.groups.weights) expected_[parameter] = moves;
}

void BackwardPass::agree_on_schedule() {
  const std::vector<std::size_t> buckets = unscoped_buckets();
  const auto ranks = static_cast<std::size_t>(parts_.everyone.size());
  std::vector<std::int64_t> moves(buckets.size() * ranks);  // By bucket, and then by rank.
  for (std::size_t index = 0; index < buckets.size(); ++index) {
    std::int64_t& own = moves[index * ranks + parts_.everyone.rank()];
    for (const std::size_t parameter : parts_.job.plan.buckets()[buckets[index]].parameters) {
      own = std::max(own, expected_.at(parameter));
    }
  }
  advance();
  // A GPU's streams do not use the transport, and to wait for them would leave it idle.
  if (parts_.streams.device.is_host()) parts_.streams.drain();
  parts_.everyone.all_reduce(fmt::format("the schedule of {} buckets", buckets.size()),
                             moves.data(), DType::i64, std::ssize(moves));
  std::vector<BucketQueue::Due> dues;
  dues.reserve(buckets.size());
  for (std::size_t index = 0; index < buckets.size(); ++index) {
    dues.push_back(
        {std::ranges::max(std::span(moves).subspan(index * ranks, ranks)), buckets[index]});
  }
  queue_.schedule(std::move(dues));
  under_way_ = true;
  advance();
}

void BackwardPass::open_scope(std::size_t unit) {
  if (expected_.empty() || !is_shared(unit)) return;
  settle_overdue();
  advance();
  queue_.count_move();
}

void BackwardPass::close_scope(std::size_t unit, bool backward) {
  if (!expected_.empty() && is_shared(unit)) {
    settle_overdue();
    queue_.count_move();
  }
  if (!backward) return;
  under_way_ = true;
  for (const std::size_t parameter : parts_.job.model.units[unit].parameters) {
    Entry& entry = entries_[parameter];
    const std::size_t scopes = parts_.job.model.parameters[parameter].units.size();
    if (++entry.scopes_closed < scopes) continue;
    if (entry.status == Status::awaited && !entry.lent) settle(parameter, Status::missing);
    if (entry.scopes_closed == scopes) queue_.leave(parameter);
  }
  queue_.admit_left();
}

void BackwardPass::advance() {
  // One batch being added, and one queued so that the link never idles.
  constexpr std::size_t kBatchesInFlight = 2;
  if (!parts_.job.settings.immediate_grad_update) return;
  issue();
  parts_.buffers.release_read(parts_.job.overlap ? kBatchesInFlight : 0);
  if (parts_.job.groups.sums && !warned_) warn_of_late_gradient();
}

void BackwardPass::end() {
  for (std::size_t parameter = 0; parameter < entries_.size(); ++parameter) {
    stop_awaiting(parameter);
  }
  queue_.admit_all();
  issue();
  parts_.buffers.release_read(0);

  for (Entry& entry : entries_) {
    entry = {.lent = entry.lent, .used = entry.used, .given = entry.given};
  }
  for (auto& [parameter, moves] : expected_) moves = 0;
  queue_.start_pass();
  under_way_ = false;
  ++passes_ended_;
}

void BackwardPass::finish() {
  if (under_way_ || passes_ended_ == 0) end();
  for (Entry& entry : entries_) entry.given = false;
  passes_ended_ = 0;
}

bool BackwardPass::awaits_gradients() const {
  if (!under_way_ && passes_ended_ > 0) return false;
  for (std::size_t parameter = 0; parameter < entries_.size(); ++parameter) {
    if (entries_[parameter].status != Status::awaited) continue;
    if (parts_.job.model.parameters[parameter].trainable()) return true;
  }
  return false;
}

void BackwardPass::start_step() {
  for (Entry& entry : entries_) entry.used = false;
  parts_.sums.start_step();
}

void BackwardPass::check_awaited(std::size_t parameter) const {
  const ParameterSpec& spec = parts_.job.model.parameters[parameter];
  if (!spec.trainable()) fail("'{}' is frozen, and takes no gradient", spec.name);
  if (entries_[parameter].status == Status::given) {
    fail(
        "'{}' was given a second gradient in one micro-batch; sum its uses first, and call "
        "step() after each backward pass",
        spec.name);
  }
  if (entries_[parameter].status == Status::missing) {
    fail("'{}' was given a gradient after its backward scope closed, or it was declared unused",
         spec.name);
  }
}

// An idle rank may still borrow: at stage 3, a loan that outlasts its scope must do so on all
// ranks.
void BackwardPass::check_not_idle(std::size_t parameter) const {
  if (parts_.clock.micro_batch()) return;
  fail("'{}' was given a gradient in a round where this rank is idle: micro_batch() is empty",
       parts_.job.model.parameters[parameter].name);
}

void BackwardPass::check_not_lent(std::size_t parameter) const {
  if (entries_[parameter].lent) {
    fail("the gradient of '{}' is already on loan", parts_.job.model.parameters[parameter].name);
  }
}

std::vector<std::size_t> BackwardPass::unscoped_buckets() const {
  const Plan& plan = parts_.job.plan;
  std::set<std::size_t> buckets;
  for (const auto& [parameter, moves] : expected_) {
    for (const std::size_t bucket : plan.buckets_of(parameter)) buckets.insert(bucket);
  }
  std::erase_if(buckets, [&](std::size_t bucket) {
    return !std::ranges::all_of(plan.buckets()[bucket].parameters, [&](std::size_t parameter) {
      return expected_.contains(parameter);
    });
  });
  std::int64_t elements = 0;
  for (const std::size_t bucket : buckets) elements += plan.buckets()[bucket].elements;
  // Holding a final norm's gradient until the pass ends costs less than a meeting of all hosts.
  if (elements <= parts_.job.settings.zero.param_persistence_threshold) return {};
  return {buckets.begin(), buckets.end()};
}

// Ranks need not open the same scopes of the other units.
bool BackwardPass::is_shared(std::size_t unit) const {
  const ModelSpec& model = parts_.job.model;
  return std::ranges::any_of(model.units[unit].parameters,
                             [&](std::size_t index) { return !model.parameters[index].local(); });
}

void BackwardPass::settle(std::size_t parameter, Status status) {
  under_way_ = true;
  entries_[parameter].status = status;
  if (status == Status::given) entries_[parameter].used = entries_[parameter].given = true;
  if (!parts_.sums.added_here(parameter)) {
    queue_.settle(parameter);
  } else if (status == Status::given) {
    to_add_here_.push_back(parameter);
  }
}

void BackwardPass::stop_awaiting(std::size_t parameter) {
  if (entries_[parameter].status != Status::awaited) return;
  if (entries_[parameter].lent) {
    parts_.failure.record(
        fmt::format("the gradient of '{}' was still on loan when its micro-batch ended",
                    parts_.job.model.parameters[parameter].name));
  }
  settle(parameter, Status::missing);
}

void BackwardPass::settle_overdue() {
  while (const std::optional<std::size_t> bucket = queue_.overdue()) {
    for (const std::size_t parameter : parts_.job.plan.buckets()[*bucket].parameters) {
      stop_awaiting(parameter);
    }
  }
}

void BackwardPass::issue() {
  for (const std::size_t parameter : to_add_here_) parts_.sums.add_here(parameter);
  to_add_here_.clear();
  while (const std::optional<std::size_t> bucket = queue_.pop()) {
    parts_.sums.reduce(*bucket, passes_ended_ > 0);
  }
}

// Few models use a layer's parameters in the order of their declaration, and nobody need mend that.
std::int64_t BackwardPass::elements_held_in_any_order() const {
  const ModelSpec& model = parts_.job.model;
  std::int64_t most = 2 * parts_.job.plan.bucket_elements();
  if (model.units.size() == 1) return most;
  for (const auto& unit : model.units) {
    std::int64_t elements = 0;
    for (const std::size_t index : unit.parameters) elements += model.parameters[index].elements();
    most = std::max(most, elements);
  }
  return most;
}

void BackwardPass::warn_of_late_gradient() {
  const std::optional<std::size_t> bucket = queue_.obstacle(tolerated_elements_);
  if (!bucket) return;
  warned_ = true;
  const std::vector<std::size_t>& members = parts_.job.plan.buckets()[*bucket].parameters;
  const auto late = std::find_if(members.begin(), members.end(), [&](std::size_t parameter) {
    return entries_[parameter].status == Status::awaited;
  });
  parts_.log.warn(fmt::format(
      "the gradient of '{}' is late, so others are held in memory for it. Give gradients in the "
      "reverse order of declaration, or say early that one is unused",
      parts_.job.model.parameters[*late].name));
}

}  // namespace zerort
