#pragma once

#include <optional>

#include "cli/commands.hpp"
#include "runtime/planning/communication.hpp"

namespace zerort::cli {

/// None if no speed is given. Throws InputError if one is wrong, or the job needs the other too.
std::optional<LinkSpeeds> read_link_speeds(const PlanArguments& arguments);

}  // namespace zerort::cli
