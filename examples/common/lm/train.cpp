#include "common/lm/train.hpp"

#include <numeric>
#include <vector>

#include "common/lm/keeper.hpp"
#include "common/lm/progress.hpp"
#include "common/metrics.hpp"

namespace lm {
namespace {

struct Step {
  zerort::StepResult result;
  double loss = 0;  ///< The mean over every rank's tokens.
};

Step run_step(const Job& job, Network& network) {
  zerort::Engine& engine = network.engine();
  const std::int64_t tokens = engine.micro_batch_size() * job.context;
  const double scale = engine.loss_scale() / (job.summed_loss ? 1 : static_cast<double>(tokens));

  // A slot for each micro-batch makes the loss, like the weights, the same on any number of ranks.
  std::vector<double> losses(static_cast<std::size_t>(engine.micro_batches_per_step()));
  // The place in the data is counted in samples, since a resumed run may have another batch size.
  const std::int64_t first_sample = engine.samples();
  const std::int64_t first_number = engine.progress().micro_batches;
  Step step;
  while (!step.result.boundary) {
    const std::optional<std::int64_t> number = engine.micro_batch();
    if (number) {
      const std::int64_t slot = *number - first_number;
      const std::int64_t size = engine.micro_batch_size();
      const Batch batch =
          job.corpus.batch(first_sample + slot * size, size, job.context, job.options.seed);
      losses[static_cast<std::size_t>(slot)] = network.backpropagate(batch, scale);
    } else {
      network.sit_out();
    }
    zerort::StepOptions options;
    if (job.summed_loss) options.tokens = number ? tokens : 0;
    step.result = engine.step(options);
  }
  engine.data_group().all_reduce(losses);
  step.loss = std::accumulate(losses.begin(), losses.end(), 0.0) /
              static_cast<double>(tokens * std::ssize(losses));
  return step;
}

}  // namespace

bool train(const zerort::World& world, const Job& job, Network& network) {
  zerort::Engine& engine = network.engine();
  Keeper keeper(world, job, engine);
  example::Metrics metrics(world, job.options.metrics, engine.progress().steps);
  ProgressLog progress(world, job, engine);
  while (engine.progress().steps < job.options.steps) {
    const auto [result, loss] = run_step(job, network);
    metrics.write(result, loss);
    progress.add(result, loss);
    if (keeper.save_if_due()) return false;
  }
  return true;
}

}  // namespace lm
