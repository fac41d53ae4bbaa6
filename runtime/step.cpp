#include "runtime/step.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "base/fail.hpp"
#include "comm/traced.hpp"

namespace zerort {
namespace {

/// All that ranks add up at a boundary. Integers, so that the order of adding cannot matter.
struct Tally {
  ExactSum squares;
  std::int64_t tokens = 0;
  std::int64_t errors = 0;
  /// For each shared parameter that is skipped when unused: the ranks that used it.
  std::vector<std::int64_t> users;

  void add_up(Transport& transport, const Tag& tag) {
    std::vector<std::int64_t> numbers = users;
    numbers.insert(numbers.end(), std::begin(squares.bins), std::end(squares.bins));
    numbers.insert(numbers.end(), {tokens, errors});
    transport.all_reduce(tag, numbers.data(), DType::i64, std::ssize(numbers));
    const auto bins = numbers.begin() + std::ssize(users);
    std::copy(numbers.begin(), bins, users.begin());
    std::copy_n(bins, ExactSum::kBins, squares.bins);
    tokens = bins[ExactSum::kBins];
    errors = bins[ExactSum::kBins + 1];
  }
};

bool counts_tokens(const Runtime& runtime) {
  return runtime.settings.reduction.average == Averaging::tokens;
}

/// A bad count is deferred and not thrown, since peers are waiting for this rank's part of the
/// step.
std::int64_t checked_tokens(Runtime& runtime, std::optional<std::int64_t> tokens) {
  const bool idle = !runtime.clock.micro_batch();
  const char* problem = nullptr;
  if (!counts_tokens(runtime)) {
    if (tokens) problem = "step() was given tokens, but zerort.reduction.average is not \"tokens\"";
  } else if (!tokens && !idle) {
    problem = "zerort.reduction.average is \"tokens\", so step() needs the micro-batch's tokens";
  } else if (tokens.value_or(0) < 0) {
    problem = "step() was given a negative number of tokens";
  } else if (idle && tokens.value_or(0) > 0) {
    problem = "step() was given tokens in a round where this rank is idle";
  }
  if (problem == nullptr) return tokens.value_or(0);
  runtime.defer(std::make_exception_ptr(InputError(problem)));
  return 0;
}

/// Tensor ranks share a micro-batch, so only the first counts its tokens.
std::int64_t own_tokens(const Runtime& runtime) {
  return runtime.groups.tensor_rank == 0 ? runtime.clock.tokens() : 0;
}

double averaging_scale(const Runtime& runtime, std::int64_t tokens) {
  auto terms = static_cast<double>(counts_tokens(runtime) ? tokens : runtime.clock.finished());
  if (runtime.settings.reduction.sum_over_ranks) terms /= runtime.plan.ranks();
  return terms == 0 ? 0 : 1 / (terms * runtime.loss_scaler.scale());
}

Tally take_tally(Runtime& runtime) {
  Tally tally{runtime.norm.total(runtime.device(), runtime.kernels(), runtime.reduce_stream),
              own_tokens(runtime), runtime.deferred_error ? 1 : 0};
  for (std::size_t index = 0; index < runtime.model.parameters.size(); ++index) {
    const ParameterSpec& parameter = runtime.model.parameters[index];
    if (parameter.options.skip_if_unused && !parameter.local()) {
      tally.users.push_back(runtime.pass.used(index) ? 1 : 0);
    }
  }
  runtime.drain();
  const Tag tag = fmt::format("the norm of step {} after {} micro-batches",
                              runtime.clock.progress.steps + 1, runtime.clock.finished());
  traced(&runtime.timeline, *runtime.everyone, tag, [&] { tally.add_up(*runtime.everyone, tag); });
  return tally;
}

void record_norm(Verdict& verdict, const ExactSum& squares) {
  verdict.finite = squares.finite();
  verdict.norm = verdict.finite ? std::sqrt(squares.value()) * verdict.scale : squares.value();
}

Verdict judge(const Runtime& runtime, const Tally& tally) {
  Verdict verdict;
  verdict.scale = averaging_scale(runtime, tally.tokens) / runtime.sums.reduction().factor();
  verdict.has_tokens = verdict.scale > 0;
  record_norm(verdict, tally.squares);
  auto users = tally.users.begin();
  for (std::size_t index = 0; index < runtime.model.parameters.size(); ++index) {
    const ParameterSpec& parameter = runtime.model.parameters[index];
    verdict.left_out.push_back(parameter.options.skip_if_unused &&
                               (parameter.local() ? !runtime.pass.used(index) : *users++ == 0));
  }
  return verdict;
}

void print_step(const Runtime& runtime, const StepResult& result) {
  const Settings& settings = runtime.settings;
  const std::int64_t period =
      settings.steps_per_print.value_or(settings.wall_clock_breakdown ? 1 : 0);
  if (period <= 0 || result.step % period != 0) return;
  std::string line =
      fmt::format("step {}: lr {:.4g}, gradient norm {:.4g}, {} skipped", result.step, result.lr,
                  result.grad_norm, runtime.clock.progress.skipped_steps);
  if (settings.dtype == DType::f16)
    line += fmt::format(", loss scale {}", runtime.loss_scaler.scale());
  if (settings.wall_clock_breakdown) {
    const double to_mean_ms = 1000.0 / static_cast<double>(runtime.steps_timed);
    const TimeReport times = runtime.time_report();
    line += fmt::format(
        "; mean ms a step: gather {:.2f}, reduce {:.2f}, norm {:.2f}, update {:.2f}, waiting "
        "{:.2f}",
        times.gather * to_mean_ms, times.reduce * to_mean_ms, times.norm * to_mean_ms,
        times.update * to_mean_ms, times.waiting * to_mean_ms);
  }
  runtime.log.announce(LogLevel::info, line);
}

StepResult describe(const Runtime& runtime, bool skipped) {
  const double norm = runtime.verdict->norm;
  return {.boundary = true,
          .skipped = skipped,
          .step = runtime.clock.progress.steps + 1,
          .lr = runtime.optimizer.learning_rate(),
          .grad_norm = norm,
          .clip_factor = skipped ? 1 : clip_factor(norm, runtime.settings.gradient_clipping)};
}

void start_next_step(Runtime& runtime, bool skipped) {
  runtime.verdict.reset();
  runtime.clock.end_step(skipped);
  runtime.pass.start_step();
  ++runtime.steps_timed;
}

StepResult conclude(Runtime& runtime, const StepResult& result) {
  const bool overflow = !runtime.verdict->finite;
  start_next_step(runtime, result.skipped);
  runtime.profiler.end_step();
  runtime.timeline.enter(Phase::forward);
  if (overflow || !result.skipped) runtime.loss_scaler.update(overflow);
  print_step(runtime, result);
  return result;
}

std::vector<std::size_t> updated_parameters(const Runtime& runtime) {
  std::vector<std::size_t> updated;
  for (std::size_t index = 0; index < runtime.model.parameters.size(); ++index) {
    if (runtime.model.parameters[index].trainable()) updated.push_back(index);
  }
  return updated;
}

}  // namespace

std::optional<double> end_micro_batch(Runtime& runtime, Call& call, const StepOptions& options) {
  if (runtime.verdict) fail("the step's gradients are finished; call apply() or discard() first");
  runtime.device().check_stream(options.stream);
  const bool boundary = options.force_boundary || runtime.clock.last_round();
  const std::int64_t tokens = checked_tokens(runtime, options.tokens);

  runtime.timeline.enter(Phase::reduce);
  runtime.pass.finish();
  runtime.gatherer.end_pass();
  runtime.clock.end_round(tokens);
  if (!boundary) {
    runtime.timeline.enter(Phase::forward);
    return std::nullopt;
  }

  runtime.sums.finish_step();
  call.enter(&TimeReport::norm);
  runtime.timeline.enter(Phase::update);
  const Tally tally = take_tally(runtime);
  if (tally.errors > 0) {
    start_next_step(runtime, true);
    runtime.consensus.share("an error", std::exchange(runtime.deferred_error, nullptr));
  }
  runtime.verdict = judge(runtime, tally);
  return runtime.verdict->norm;
}

StepResult apply_verdict(Runtime& runtime, Stream stream) {
  const Verdict& verdict = *runtime.verdict;
  const StepResult result = describe(runtime, !verdict.finite || !verdict.has_tokens);
  if (!result.skipped) {
    runtime.device().order(stream, runtime.reduce_stream);
    runtime.optimizer.update(verdict.scale * result.clip_factor, verdict.left_out,
                             runtime.reduce_stream);
    runtime.gatherer.spread(updated_parameters(runtime), stream);
  }
  return conclude(runtime, result);
}

StepResult discard_verdict(Runtime& runtime) { return conclude(runtime, describe(runtime, true)); }

// This is also the barrier after which no rank reads the weights that the update will overwrite.
void confirm_verdict(Runtime& runtime, std::string_view action) {
  if (!runtime.verdict) fail("{}() needs finish_gradients() to have returned a norm", action);
  Verdict& verdict = *runtime.verdict;
  runtime.drain();
  const Tag tag = fmt::format("{}() of step {} at the rate {}", action,
                              runtime.clock.progress.steps + 1, runtime.optimizer.learning_rate());
  std::int64_t edits = verdict.edited ? 1 : 0;
  traced(&runtime.timeline, *runtime.everyone, tag,
         [&] { runtime.everyone->all_reduce(tag, &edits, DType::i64, 1); });
  if (edits == 0) return;
  average_in_place(runtime);
  runtime.sums.square();
  record_norm(verdict, take_tally(runtime).squares);
}

void average_in_place(Runtime& runtime) {
  const double scale = std::exchange(runtime.verdict->scale, 1.0);
  if (scale != 1) runtime.sums.scale(static_cast<float>(scale));
}

double scale_so_far(Runtime& runtime) {
  std::int64_t tokens = own_tokens(runtime);
  if (counts_tokens(runtime)) {
    runtime.everyone->all_reduce("the count of tokens", &tokens, DType::i64, 1);
  }
  return averaging_scale(runtime, tokens);
}

}  // namespace zerort
