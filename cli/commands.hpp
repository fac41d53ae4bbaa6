// The subcommands of `zerort`. Each prints its result, or throws; main.cpp parses their arguments.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "zerort/config.hpp"

namespace zerort::cli {

/// CONFIG [--set KEY=VALUE]...
struct ConfigArguments {
  std::string file;
  std::vector<std::string> assignments;

  Config load() const;
};

struct CheckArguments {
  ConfigArguments config;
  std::optional<int> ranks;
  bool json = false;
};

void check(const CheckArguments& arguments);

/// The JSON Schema of a config.
void print_schema();
/// The reference page, in Markdown.
void print_keys();

}  // namespace zerort::cli
