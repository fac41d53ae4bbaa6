#pragma once

#include <cstdint>
#include <string>
#include <zerort/numbers.hpp>

#include "common/lm/options.hpp"
#include "common/program.hpp"
#include "torch_llama/training/lora.hpp"

namespace llama {

constexpr std::int64_t kUsualContext = 256;

/// The command line. An empty name or a size of 0 was not given. Each method throws InputError for
/// flags that are missing, misspelt or of no effect.
struct Options {
  lm::Options run;
  std::int64_t lora_rank = 0;
  std::int64_t lora_alpha = 0;
  std::string lora_targets;
  std::string export_dtype;
  bool recompute = false;

  void add_to(example::Program& program);
  void check() const;
  Lora lora() const;
  zerort::DType export_type() const;
};

}  // namespace llama
