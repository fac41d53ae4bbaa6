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

struct CheckpointArguments {
  /// A checkpoint, or a directory whose newest complete one is meant.
  std::string path;
  bool each_tensor = false;
  std::string file;
  std::string type = "fp32";
  bool only_trained = false;
  bool tied_once = false;
};

void print_checkpoint(const CheckpointArguments& arguments);
void verify_checkpoint(const CheckpointArguments& arguments);
void export_checkpoint(const CheckpointArguments& arguments);

struct PlanArguments {
  ConfigArguments config;
  std::string parameters;
  /// In place of `parameters`: saved weights, and patterns for those that are not frozen.
  std::vector<std::string> model;
  std::vector<std::string> trainable;
  int ranks = 1;
  int ranks_per_host = 8;
  /// What a rank may use. Empty, nothing is said of fitting.
  std::string memory;
  /// What a rank can send. With both empty, nothing is said of time.
  std::string host_link;
  std::string network_link;
  std::optional<std::string> latency;  ///< In microseconds.
  bool no_nvlink = false;
  bool json = false;
};

void print_plan(const PlanArguments& arguments);

struct LaunchArguments {
  /// On this host. Every host has as many.
  int ranks = 1;
  /// Under srun, its tasks by default. Otherwise one.
  std::optional<int> hosts;
  std::optional<int> host_number;
  std::optional<std::string> master_address;
  std::optional<int> master_port;
  /// The meeting turns away ranks that have another.
  std::optional<std::string> job_name;
};

/// Runs `command` as this host's processes of a job. Returns the exit status of the first to fail
/// (128 plus the signal, if one killed it), or 0. Throws InputError if it cannot be run.
int launch(const LaunchArguments& arguments, const std::vector<std::string>& command);

}  // namespace zerort::cli
