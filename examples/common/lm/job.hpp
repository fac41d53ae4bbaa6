#pragma once

#include <cstdint>
#include <string>
#include <zerort/zerort.hpp>

#include "common/lm/corpus.hpp"
#include "common/lm/export.hpp"
#include "common/lm/network.hpp"
#include "common/lm/options.hpp"

namespace lm {

/// What is trained, on what and how. Each program derives its own, whose constructor reads and
/// checks every input, so that none can fail after training has begun.
struct Job {
  Options options;
  /// With this program's values for what the file leaves open.
  zerort::Config config;
  /// Under "tokens" averaging the engine wants the summed loss, and does the dividing itself.
  bool summed_loss = false;

  /// The model, for the first line of output.
  std::string description;
  /// Flags that change what the weights mean, so that a resumed run must repeat them.
  std::string lasting_flags;
  Initializer initializer;
  Corpus corpus;
  /// The tokens in a training sequence.
  std::int64_t context = 0;
  Export result;

 protected:
  Job(const zerort::Config& given_config, const Options& given_options);

  /// --context, or else `usual`, for a model with this many positions.
  std::int64_t choose_context(std::int64_t usual, std::int64_t positions) const;
  /// Local. Refuses --metrics and --export if they cannot be written, or would destroy a file.
  void prepare_outputs(const zerort::World& world) const;
};

}  // namespace lm
