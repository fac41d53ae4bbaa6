#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/local_state.hpp"
#include "checkpoint/shard_file.hpp"
#include "zerort/checkpoint.hpp"

namespace zerort::checkpoint {

/// What one rank puts into a checkpoint. It refers to memory that it does not own.
struct Contribution {
  Manifest manifest;
  std::vector<ShardEntry> entries;
};

Contribution contribution_of(const LocalState& local, const ProgramState& state, Contents contents);

struct Destination {
  std::filesystem::path directory;
  int keep_last = 0;
};

/// Collective. Writes every rank's file and commits the checkpoint, or throws on all. Returns this
/// rank's warnings, since it may run on a thread that the caller's log does not expect.
std::vector<std::string> write_checkpoint(Transport& transport, const Destination& destination,
                                          Contribution contribution);

/// Throws InputError for a name that no file could hold.
void check_names(const LocalState& local);

/// The manifest of the whole job, from the text of each rank's own.
Manifest join_manifests(const std::vector<std::string>& texts);

}  // namespace zerort::checkpoint
