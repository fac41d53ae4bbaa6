#pragma once

#include <cstdint>
#include <string>

#include "runtime/context.hpp"

namespace zerort {

/// For a GPU that has run out of memory: the least drastic setting under which the engine would
/// fit.
std::string what_would_fit(const Context& context, std::int64_t free_bytes);

}  // namespace zerort
