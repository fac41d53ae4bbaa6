#include "comm/transports/failures.hpp"

#include <fmt/core.h>

namespace zerort {
namespace {

std::string quote_error(const Suspect& suspect) {
  if (suspect.last_error.empty()) return {};
  return fmt::format("; rank {}'s last error was: {}", suspect.rank, suspect.last_error);
}

}  // namespace

std::string died_in(std::string_view operation, const Suspect& suspect) {
  return fmt::format("rank {} died while others waited for it in {}{}", suspect.rank, operation,
                     quote_error(suspect));
}

std::string lost_in(std::string_view operation, const Suspect& suspect, std::string_view reason) {
  return fmt::format("rank {} died or was cut off ({}) while others waited for it in {}{}",
                     suspect.rank, reason, operation, quote_error(suspect));
}

std::string left_during(std::string_view operation, const Suspect& suspect) {
  return fmt::format("rank {} left while others waited for it in {}{}", suspect.rank, operation,
                     quote_error(suspect));
}

std::string late_for(std::string_view operation, std::span<const Suspect> suspects,
                     double seconds) {
  std::string late;
  std::string causes;
  for (const Suspect& suspect : suspects) {
    late += fmt::format("{}rank {}", late.empty() ? "" : ", ", suspect.rank);
    causes += quote_error(suspect);
  }
  return fmt::format("{} did not come to {} within {:g} s (zerort.timeout_seconds){}", late,
                     operation, seconds, causes);
}

std::string out_of_step(const Suspect& first, std::string_view first_operation,
                        const Suspect& second, std::string_view second_operation) {
  return fmt::format("the ranks are out of step: rank {} is in {}, and rank {} is in {}{}{}{}",
                     first.rank, first_operation, second.rank, second_operation,
                     first_operation == second_operation ? " with other sizes or types" : "",
                     quote_error(first), quote_error(second));
}

std::string deadlocked(const Suspect& first, std::string_view first_operation,
                       const Suspect& second, std::string_view second_operation) {
  return out_of_step(first, first_operation, second,
                     fmt::format("{}, with another group or engine", second_operation));
}

}  // namespace zerort
