#pragma once

#include <cstdint>
#include <zerort/zerort.hpp>

#include "common/lm/job.hpp"
#include "gpt/training/architecture.hpp"
#include "gpt/training/options.hpp"
#include "gpt/training/vocabulary.hpp"

namespace gpt {

struct Job : lm::Job {
  /// Local.
  Job(const zerort::World& world, const zerort::Config& given_config, const Options& flags);

  Architecture architecture;
  Vocabulary vocabulary;
  /// The tokens to sample at the end.
  std::int64_t sample = 0;
};

}  // namespace gpt
