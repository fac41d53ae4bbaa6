// Low-rank adapters, as PEFT names, starts and saves them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "common/lm/export.hpp"
#include "common/lm/network.hpp"
#include "torch_llama/training/architecture.hpp"

namespace llama {

/// With a rank of 0 there are no adapters, and the whole model is trained.
struct Lora {
  std::int64_t rank = 0;
  std::int64_t alpha = 0;
  /// Names such as "q_proj".
  std::set<std::string> targets;

  double scale() const {
    return rank == 0 ? 0 : static_cast<double>(alpha) / static_cast<double>(rank);
  }
  bool adapts(const Projection& projection) const {
    return targets.contains(projection.name.substr(projection.name.rfind('.') + 1));
  }

  /// The command line's words for these adapters.
  std::string flags() const;

  /// The factors A, [rank, inputs], and B, [outputs, rank], of each adapted projection.
  std::vector<zerort::TensorInfo> tensors(const Architecture& architecture) const;
  /// Gives the factors their values, and leaves all else to `base`. A's depend on the seed and its
  /// name alone. B's are zeros, so training starts from the base model's loss.
  lm::Initializer initializer(lm::Initializer base, std::uint64_t seed) const;
  /// An adapter for the model in the folder `base`, which PEFT loads.
  lm::Export describe_export(const Architecture& architecture,
                             const std::filesystem::path& base) const;
};

}  // namespace llama
