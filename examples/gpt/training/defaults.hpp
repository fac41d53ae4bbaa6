#pragma once

#include <zerort/zerort.hpp>

#include "gpt/training/options.hpp"

namespace gpt {

/// `config` with this program's values for the keys that it leaves out or sets to "auto".
zerort::Config with_defaults(zerort::Config config, const Options& options);

}  // namespace gpt
