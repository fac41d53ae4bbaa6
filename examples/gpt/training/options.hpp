#pragma once

#include <cstdint>
#include <string>

#include "common/lm/options.hpp"
#include "common/program.hpp"

namespace gpt {

/// The command line. An empty name or a size of 0 was not given.
struct Options {
  lm::Options run;
  std::string data;
  std::int64_t sample = -1;
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  std::int64_t width = 0;

  void add_to(example::Program& program);
  /// Throws InputError for flags that contradict each other.
  void check() const;
};

}  // namespace gpt
