#include "common/lm/job.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "common/lm/defaults.hpp"
#include "common/metrics.hpp"

namespace lm {

Job::Job(const zerort::Config& given_config, const Options& given_options)
    : options(given_options),
      config(with_defaults(given_config, given_options)),
      summed_loss(config.get("zerort.reduction.average") == "tokens") {
  options.check();
}

std::int64_t Job::choose_context(std::int64_t usual, std::int64_t positions) const {
  if (options.context == 0) return std::min(usual, positions);
  if (options.context <= positions) return options.context;
  throw zerort::InputError(fmt::format("--context is {}, but {} has only {} positions",
                                       options.context, options.model, positions));
}

void Job::prepare_outputs(const zerort::World& world) const {
  if (world.rank() != 0) return;
  example::Metrics::check(options.metrics);
  result.make_folder();
}

}  // namespace lm
