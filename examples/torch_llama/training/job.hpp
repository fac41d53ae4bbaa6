#pragma once

#include <zerort/zerort.hpp>

#include "common/lm/job.hpp"
#include "torch_llama/training/architecture.hpp"
#include "torch_llama/training/lora.hpp"
#include "torch_llama/training/options.hpp"

namespace llama {

struct Job : lm::Job {
  /// Local.
  Job(const zerort::World& world, const zerort::Config& given_config, const Options& flags);

  Architecture architecture;
  Lora lora;
};

}  // namespace llama
