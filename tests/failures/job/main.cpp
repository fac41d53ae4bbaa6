// The sample job as a program that resumes by itself, and fails on request.
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "common/program.hpp"
#include "tests/checkpoint/sample_job.hpp"

namespace {

struct Options {
  std::string directory;
  std::string out;
  std::int64_t steps = 12;
  std::int64_t rows = 30;
  int signal = 0;
  std::int64_t signal_step = 0;
};

constinit zerort::StopRequest stop;

void train(const zerort::World& world, const zerort::Config& config, const Options& options) {
  zerort::test::SampleJob job(world, config, {.rows = options.rows});
  zerort::Checkpoints checkpoints(job.engine(), options.directory, 2);
  checkpoints.resume();
  std::printf("rank %d is process %d at step %d\n", world.rank(), ::getpid(),
              static_cast<int>(job.engine().progress().steps));
  std::fflush(stdout);
  while (job.engine().progress().steps < options.steps) {
    const std::int64_t step = job.step().step;
    if (world.rank() == 1 && step == options.signal_step) std::raise(options.signal);
    const zerort::ProgramState state{.shared_bytes = "step " + std::to_string(step)};
    if (stop.raised_on_any(job.engine())) return checkpoints.save(state);
    step % 2 == 0 ? checkpoints.save_in_background(state) : checkpoints.save(state);
  }
  checkpoints.wait();
  if (!options.out.empty()) zerort::export_weights(job.engine(), options.out);
}

}  // namespace

int main(int argc, char** argv) {
  std::signal(SIGTERM, [](int) { stop.raise(); });
  Options options;
  example::Program program("resumable_job", "Trains a small model, saving at every step.");
  program.required("--checkpoints", options.directory,
                   "Resume from this directory, and save to it");
  program.option("--out", options.out, "Gets the weights at the end");
  program.option("--steps", options.steps, "Stop after this step");
  program.option("--rows", options.rows, "The size of the largest tensor");
  program.option("--signal", options.signal, "Rank 1 raises this signal...");
  program.option("--signal-step", options.signal_step, "...after this step");
  return program.run(argc, argv, [&](auto& world, auto& config) { train(world, config, options); });
}
