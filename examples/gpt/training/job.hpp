#pragma once

#include <cstdint>
#include <zerort/zerort.hpp>

#include "gpt/training/architecture.hpp"
#include "gpt/training/corpus.hpp"
#include "gpt/training/options.hpp"
#include "gpt/training/vocabulary.hpp"

namespace gpt {

/// What is trained, on what and how.
struct Job {
  /// Local. Reads and checks every input, so that none can fail after training has begun.
  Job(const zerort::World& world, const zerort::Config& given_config, const Options& given_options);

  Options options;
  /// With this program's values for what the file leaves open.
  zerort::Config config;
  Architecture architecture;
  Initializer initializer;
  Vocabulary vocabulary;
  Corpus corpus;
  /// The tokens in a training sequence.
  std::int64_t context = 0;
  /// Under "tokens" averaging the engine wants the summed loss, and does the dividing itself.
  bool summed_loss = false;
};

}  // namespace gpt
