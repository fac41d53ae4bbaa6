#include "runtime/step/step.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/fail.hpp"
#include "comm/traced.hpp"

namespace zerort {

/// All that ranks add up at a boundary. Integers, so that the order of adding cannot matter.
struct Step::Totals {
  ExactSum squares;
  std::int64_t tokens;
  std::int64_t skipped;  ///< Micro-batches with no data, once for each tensor rank.
  std::int64_t failures;
  /// For each shared parameter that is skipped when unused: the ranks that used it.
  std::vector<std::int64_t> users;

  double norm(double scale) const {
    return squares.finite() ? std::sqrt(squares.value()) * scale : squares.value();
  }
};

bool Step::end_micro_batch(const StepOptions& options) {
  if (gradient_) fail("the step's gradients are finished; call apply() or discard() first");
  parts_.streams.device.check_stream(options.stream);
  const bool boundary = options.force_boundary || parts_.clock.last_round();
  const std::int64_t tokens = checked_tokens(options.tokens);

  parts_.scopes.end_pass(options.stream);
  parts_.pass.finish();
  parts_.clock.end_round(tokens);
  if (boundary) parts_.sums.finish_step();
  return boundary;
}

double Step::agree_on_norm() {
  const Totals totals = add_up_totals();
  const int tensor_ranks = parts_.job.groups.tensor.size;
  parts_.clock.leave_out(totals.skipped / tensor_ranks);
  const bool lopsided = totals.skipped % tensor_ranks != 0;
  if (lopsided)
    parts_.failure.record("only some ranks of a tensor group called skip_micro_batch()");
  if (totals.failures > 0 || lopsided) {
    start_next(true);
    parts_.failure.throw_everywhere();
  }

  const double scale = averaging_scale(totals.tokens, totals.skipped) / parts_.sums.factor();
  gradient_ = {.scale = scale, .norm = totals.norm(scale), .has_data = scale > 0};
  auto users = totals.users.begin();
  for (const ParameterSpec& parameter : parts_.job.model.parameters) {
    const bool used_here = parts_.pass.used(gradient_->unused.size());
    gradient_->unused.push_back(parameter.options.skip_if_unused &&
                                (parameter.local() ? !used_here : *users++ == 0));
  }
  return gradient_->norm;
}

StepResult Step::apply(Stream stream, const PieceVisitor& rule) {
  barrier_before_update(rule ? "apply_with" : "apply");
  const StepResult result = describe(!std::isfinite(gradient_->norm) || !gradient_->has_data);
  if (result.skipped) return conclude(result);

  std::vector<std::size_t> updated;
  for (std::size_t index = 0; index < parts_.job.model.parameters.size(); ++index) {
    if (parts_.job.model.parameters[index].trainable() && !gradient_->unused[index])
      updated.push_back(index);
  }
  parts_.streams.device.order(stream, parts_.streams.reduce);
  if (rule) {
    update_by(rule, result.clip_factor, updated, stream);
  } else {
    parts_.optimizer.update(gradient_->scale * result.clip_factor, updated, parts_.streams.reduce);
  }
  parts_.disk_failure.confirm("the end of the update");
  parts_.gatherer.refresh(updated, stream);
  return conclude(result);
}

void Step::update_by(const PieceVisitor& rule, double clip, std::span<const std::size_t> parameters,
                     Stream stream) {
  const double sign = parts_.job.settings.optimizer.maximize ? -1 : 1;
  parts_.sums.scale(static_cast<float>(sign * gradient_->scale * clip));
  const Optimizer::Counters before = parts_.optimizer.counters;
  try {
    parts_.connections.consensus().together("the caller's update", [&] {
      parts_.optimizer.update_with(rule, parameters, parts_.streams.reduce);
    });
  } catch (const CommunicationError&) {
    throw;
  } catch (const Error&) {
    parts_.disk_failure.confirm("the end of the update");
    // What it did update stays, and every rank must have those weights.
    parts_.optimizer.counters = before;
    parts_.optimizer.agree_on_copies(parameters, parts_.streams.reduce);
    start_next(true);
    parts_.gatherer.refresh(parameters, stream);
    throw;
  }
}

StepResult Step::discard() {
  barrier_before_update("discard");
  return conclude(describe(true));
}

// The ranks of a host may have one copy of the weights, and after this none of them is reading it.
// They also find out whether all mean to do the same, and whether any has edited or failed the
// step.
void Step::barrier_before_update(std::string_view action) {
  if (!gradient_) fail("{}() needs finish_gradients() to have returned a norm", action);
  std::int64_t counts[] = {gradient_->edited ? 1 : 0, parts_.failure.recorded() ? 1 : 0};
  all_reduce(fmt::format("{}() of step {} {}", action, parts_.clock.progress.steps + 1,
                         parts_.optimizer.describe_next()),
             counts);
  const auto [edits, failures] = counts;
  if (failures > 0) {
    start_next(true);
    parts_.failure.throw_everywhere();
  }
  if (edits == 0) return;
  average_in_place();
  parts_.sums.square();
  gradient_->norm = add_up_totals().norm(1);
}

Step::Position Step::position() const {
  if (gradient_) return Position::gradients_finished;
  if (parts_.pass.under_way()) return Position::in_backward_pass;
  return parts_.clock.first_round() ? Position::between_steps : Position::between_micro_batches;
}

double Step::scale_so_far(bool alone) {
  if (alone) return averaging_scale(0, 0);
  std::int64_t counts[] = {own_tokens(), parts_.clock.skipped()};
  all_reduce("the count of the data so far", counts);
  return averaging_scale(counts[0], counts[1]);
}

double Step::scale_of_reduced_sums() {
  return gradient_ ? gradient_->scale : scale_so_far(false) / parts_.sums.factor();
}

void Step::prepare_edit(std::size_t parameter) {
  average_in_place();
  gradient_->edited = true;
  gradient_->unused[parameter] = false;
}

// A bad count fails the step and is not thrown, since peers are waiting for this rank's part of it.
std::int64_t Step::checked_tokens(std::optional<std::int64_t> tokens) {
  const bool idle = !parts_.clock.micro_batch();
  const char* problem = nullptr;
  if (parts_.job.settings.reduction.average != Averaging::tokens) {
    if (tokens) problem = "step() was given tokens, but zerort.reduction.average is not \"tokens\"";
  } else if (!tokens && !idle) {
    problem = "zerort.reduction.average is \"tokens\", so step() needs the micro-batch's tokens";
  } else if (tokens.value_or(0) < 0) {
    problem = "step() was given a negative number of tokens";
  } else if (idle && tokens.value_or(0) > 0) {
    problem = "step() was given tokens in a round where this rank is idle";
  }
  if (problem == nullptr) return tokens.value_or(0);
  parts_.failure.record(problem);
  return 0;
}

// Tensor ranks share a micro-batch, so only the first counts its tokens.
std::int64_t Step::own_tokens() const {
  return parts_.job.groups.tensor.rank == 0 ? parts_.clock.tokens() : 0;
}

double Step::averaging_scale(std::int64_t tokens, std::int64_t skipped) const {
  const ReductionSettings& reduction = parts_.job.settings.reduction;
  const std::int64_t micro_batches =
      parts_.clock.finished() - skipped / parts_.job.groups.tensor.size;
  auto terms = static_cast<double>(reduction.average == Averaging::tokens ? tokens : micro_batches);
  if (reduction.sum_over_ranks) terms /= parts_.job.groups.data.size;
  return terms == 0 ? 0 : 1 / (terms * parts_.loss_scaler.scale());
}

void Step::all_reduce(const Tag& tag, std::span<std::int64_t> counts) {
  parts_.streams.drain();
  Transport& everyone = parts_.connections.everyone();
  traced(&parts_.timeline, everyone, tag,
         [&] { everyone.all_reduce(tag, counts.data(), DType::i64, std::ssize(counts)); });
}

Step::Totals Step::add_up_totals() {
  const Tag tag = fmt::format("the norm of step {} after {} micro-batches",
                              parts_.clock.progress.steps + 1, parts_.clock.finished());
  // Before any wait for the GPU, which would never end if the ranks were out of step.
  parts_.connections.compare_logs(tag);
  ExactSum squares = parts_.sums.own_squares();
  parts_.disk_failure.share(tag);
  std::vector<std::int64_t> counts(std::begin(squares.bins), std::end(squares.bins));
  counts.insert(counts.end(),
                {own_tokens(), parts_.clock.skipped(), parts_.failure.recorded() ? 1 : 0});
  for (std::size_t index = 0; index < parts_.job.model.parameters.size(); ++index) {
    const ParameterSpec& parameter = parts_.job.model.parameters[index];
    if (parameter.options.skip_if_unused && !parameter.local())
      counts.push_back(parts_.pass.used(index) ? 1 : 0);
  }
  all_reduce(tag, counts);
  const auto rest = counts.begin() + ExactSum::kBins;
  std::copy(counts.begin(), rest, squares.bins);
  return {squares, rest[0], rest[1], rest[2], {rest + 3, counts.end()}};
}

// Scales the sums to the gradient itself, so that what is written among them is kept exactly.
void Step::average_in_place() {
  const double scale = std::exchange(gradient_->scale, 1.0);
  if (scale != 1) parts_.sums.scale(static_cast<float>(scale));
}

StepResult Step::describe(bool skipped) const {
  return {.boundary = true,
          .skipped = skipped,
          .step = parts_.clock.progress.steps + 1,
          .lr = parts_.optimizer.learning_rate(),
          .grad_norm = gradient_->norm,
          .clip_factor =
              skipped ? 1 : clip_factor(gradient_->norm, parts_.job.settings.gradient_clipping)};
}

StepResult Step::conclude(const StepResult& result) {
  const bool overflow = !std::isfinite(result.grad_norm);
  start_next(result.skipped);
  if (overflow || !result.skipped) parts_.loss_scaler.update(overflow);
  return result;
}

void Step::start_next(bool skipped) {
  gradient_.reset();
  parts_.clock.end_step(skipped);
  parts_.pass.start_step();
}

}  // namespace zerort
