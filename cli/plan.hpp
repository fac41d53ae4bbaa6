#pragma once

#include <string>

#include "cli/commands.hpp"

namespace zerort::cli {

struct PlanArguments {
  ConfigArguments config;
  std::string parameters;
  int ranks = 1;
  int ranks_per_host = 8;
  /// What a rank may use. Empty, nothing is said of fitting.
  std::string memory;
  bool json = false;
};

void print_plan(const PlanArguments& arguments);

}  // namespace zerort::cli
