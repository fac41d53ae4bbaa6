#include "common/lm/keeper.hpp"

#include <fmt/core.h>

#include <csignal>
#include <cstdio>
#include <string>

namespace lm {
namespace {

constexpr int kKeptCheckpoints = 2;

constinit zerort::StopRequest stop_request;

void handle_stop_signals(void (*handler)(int)) {
  std::signal(SIGTERM, handler);
  std::signal(SIGINT, handler);
}

/// The data depends on these alone, so the engine's count of samples is the place in it.
std::string describe_batches(const Job& job, const zerort::Engine& engine) {
  return fmt::format("{} sequences of {} out of {} tokens, with seed {}", engine.micro_batch_size(),
                     job.context, job.corpus.tokens().size(), job.options.seed);
}

/// A checkpoint holds the batches' description, and then the lasting flags, if any, on a new line.
std::string describe_run(const Job& job, const zerort::Engine& engine) {
  return describe_batches(job, engine) + (job.lasting_flags.empty() ? "" : "\n") +
         job.lasting_flags;
}

void compare_runs(const zerort::World& world, const Job& job, const zerort::Engine& engine,
                  const zerort::LoadedCheckpoint& loaded) {
  const std::size_t end = loaded.shared_bytes.find('\n');
  const std::string batches = loaded.shared_bytes.substr(0, end);
  const std::string flags = end == std::string::npos ? "" : loaded.shared_bytes.substr(end + 1);
  if (flags != job.lasting_flags) {
    throw zerort::InputError(fmt::format(R"(cannot resume from {}: it has "{}", and this run "{}")",
                                         loaded.path.string(), flags, job.lasting_flags));
  }
  if (world.rank() == 0 && batches != describe_batches(job, engine)) {
    fmt::print(stderr, "warning: the saved run drew {}, and this one draws {}\n", batches,
               describe_batches(job, engine));
  }
}

/// A periodic save is not worth the run: the next one may succeed.
void save_or_warn(zerort::Checkpoints& checkpoints, const zerort::ProgramState& state,
                  const zerort::World& world) {
  try {
    checkpoints.save_in_background(state);
  } catch (const zerort::CommunicationError&) {
    throw;
  } catch (const zerort::InputError&) {
    throw;  // Another job has the directory, so no later save would succeed.
  } catch (const zerort::Error& error) {
    if (world.rank() == 0) fmt::print(stderr, "warning: a save did not start: {}\n", error.what());
  }
}

}  // namespace

Keeper::Keeper(const zerort::World& world, const Job& job, zerort::Engine& engine)
    : world_(world),
      options_(job.options),
      engine_(engine),
      state_{.shared_bytes = describe_run(job, engine)} {
  if (options_.checkpoints.empty()) return;
  // What is frozen comes from --model again.
  checkpoints_.emplace(engine, options_.checkpoints, kKeptCheckpoints, zerort::Contents::trained);
  const std::optional<zerort::LoadedCheckpoint> loaded = checkpoints_->resume();
  if (loaded) compare_runs(world, job, engine, *loaded);
  handle_stop_signals([](int) { stop_request.raise(); });
  if (loaded && world.rank() == 0) fmt::print("Resuming from {}\n", loaded->path.string());
}

Keeper::~Keeper() {
  if (checkpoints_) handle_stop_signals(SIG_DFL);
}

bool Keeper::save_if_due() {
  if (!checkpoints_) return false;
  const std::int64_t step = engine_.progress().steps;
  const bool stopping = stop_request.raised_on_any(engine_);
  if (stopping || step == options_.steps) {
    checkpoints_->save(state_);
  } else if (step % options_.steps_per_save() == 0) {
    save_or_warn(*checkpoints_, state_, world_);
  }
  if (stopping && world_.rank() == 0) {
    fmt::print("Stopped after step {}, and saved it in {}. The same command resumes.\n", step,
               options_.checkpoints);
    std::fflush(stdout);
  }
  return stopping;
}

}  // namespace lm
