// What every transport says when a collective cannot go on.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace zerort {

/// A rank that an error names, by its number in the job, and the last error that it reported.
struct Suspect {
  int rank;
  std::string last_error;
};

std::string died_in(std::string_view operation, const Suspect& suspect);
/// It died or was cut off. From another host, the two cannot be told apart.
std::string lost_in(std::string_view operation, const Suspect& suspect, std::string_view reason);
std::string left_during(std::string_view operation, const Suspect& suspect);
std::string late_for(std::string_view operation, std::span<const Suspect> suspects, double seconds);
std::string out_of_step(const Suspect& first, std::string_view first_operation,
                        const Suspect& second, std::string_view second_operation);
/// Out of step, with the two operations in different groups.
std::string deadlocked(const Suspect& first, std::string_view first_operation,
                       const Suspect& second, std::string_view second_operation);

}  // namespace zerort
