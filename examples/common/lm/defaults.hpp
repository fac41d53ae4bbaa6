#pragma once

#include <zerort/zerort.hpp>

#include "common/lm/options.hpp"

namespace lm {

/// `config` with this program's values for the keys that it leaves out or sets to "auto".
zerort::Config with_defaults(zerort::Config config, const Options& options);

}  // namespace lm
