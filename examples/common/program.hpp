// What every example does before and after its own work: flags, the config, errors, the exit code.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <zerort/zerort.hpp>

namespace example {

/// A command line with --help, --config FILE and --set KEY=VALUE, and the options added here. A
/// variable's value at the time of the call is its default.
class Program {
 public:
  using Body = std::function<void(zerort::World&, zerort::Config&)>;

  Program(const std::string& name, const std::string& description);
  ~Program();

  void required(const std::string& name, std::string& value, const std::string& help);
  void option(const std::string& name, std::string& value, const std::string& help);
  void option(const std::string& name, std::int64_t& value, const std::string& help,
              std::int64_t least = 0);
  void option(const std::string& name, int& value, const std::string& help, int least = 0);
  void option(const std::string& name, double& value, const std::string& help, double least = 0);
  void flag(const std::string& name, bool& value, const std::string& help);

  /// Reads the flags, joins the job, loads the config and runs `body`. Returns the exit code: 0, 2
  /// for bad flags or an InputError, and 1 for any other error.
  int run(int argc, char** argv, const Body& body);

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace example
