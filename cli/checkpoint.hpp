// The subcommands of `zerort checkpoint`.
#pragma once

#include <string>

namespace zerort::cli {

struct CheckpointArguments {
  /// A checkpoint, or a directory whose newest complete one is meant.
  std::string path;
  bool each_tensor = false;
  std::string file;
  std::string type = "fp32";
};

void print_checkpoint(const CheckpointArguments& arguments);
void verify_checkpoint(const CheckpointArguments& arguments);
void export_checkpoint(const CheckpointArguments& arguments);

}  // namespace zerort::cli
