#pragma once

#include <cstdint>
#include <string>

#include "common/program.hpp"

namespace lm {

/// The flags that every language model's program has. An empty name or a size of 0 was not given.
struct Options {
  std::string tokens;
  std::string model;
  std::string metrics;
  std::string export_folder;
  std::string checkpoints;
  std::int64_t save_every = 0;
  std::int64_t steps = 600;
  std::int64_t seed = 0;
  std::int64_t context = 0;

  std::int64_t steps_per_save() const { return save_every > 0 ? save_every : 100; }

  void add_to(example::Program& program, std::int64_t usual_context);
  /// Throws InputError for flags that contradict each other.
  void check() const;
};

}  // namespace lm
