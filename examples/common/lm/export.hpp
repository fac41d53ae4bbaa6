#pragma once

#include <filesystem>
#include <string>
#include <vector>
#include <zerort/safetensors.hpp>
#include <zerort/zerort.hpp>

#include "common/lm/files.hpp"
#include "common/lm/network.hpp"

namespace lm {

/// The folder that --export names, and what it is to hold. With no folder, it does nothing.
struct Export {
  std::filesystem::path folder;
  /// All but the weights.
  Files files;
  /// The network's parameters, each with the type that it is written in.
  std::vector<zerort::TensorInfo> tensors;
  std::string weights_file = "model.safetensors";
  /// Comes before each tensor's name in that file.
  std::string prefix;

  /// Local. Refuses a folder that cannot be written, in which the export would replace a file that
  /// no earlier export wrote, or in which it would be mixed with an earlier export's files.
  void make_folder() const;
  /// Collective. The weights are the masters, streamed a tensor at a time.
  void write(const zerort::World& world, Network& network) const;
};

}  // namespace lm
