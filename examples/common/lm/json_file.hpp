#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <zerort/error.hpp>

#include "common/lm/files.hpp"

namespace lm {

inline nlohmann::json read_json_object(const std::filesystem::path& file) {
  try {
    nlohmann::json value = nlohmann::json::parse(read_file(file));
    if (!value.is_object()) throw zerort::InputError(file.string() + " must hold a JSON object");
    return value;
  } catch (const nlohmann::json::exception& error) {
    throw zerort::InputError(file.string() + " is not JSON: " + error.what());
  }
}

}  // namespace lm
