#pragma once

#include <string>
#include <vector>

#include "zerort/model.hpp"

namespace zerort::cli {

struct DescribedModel {
  Model model;
  std::string description;
};

/// Declares the parameters that safetensors headers list, with each numbered layer as a unit.
/// `paths` are files or Hugging Face folders: a model, and then any adapters of it. `trainable` are
/// shell patterns for the names that are not frozen, and with none, nothing is frozen.
DescribedModel read_saved_model(const std::vector<std::string>& paths,
                                const std::vector<std::string>& trainable);

}  // namespace zerort::cli
