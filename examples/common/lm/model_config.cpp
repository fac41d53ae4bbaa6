#include "common/lm/model_config.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "common/lm/json_file.hpp"

namespace lm {

using nlohmann::json;

namespace {

json read_config_in(const std::filesystem::path& folder) {
  if (!is_directory(folder)) {
    throw zerort::InputError(fmt::format(
        "--model {} is not a folder; scripts/prepare_model.py makes one from a name on the hub",
        folder.string()));
  }
  if (exists(folder / "adapter_config.json")) {
    throw zerort::InputError(fmt::format(
        "--model {} holds an adapter; give a whole model, such as PEFT's merge_and_unload() makes",
        folder.string()));
  }
  return read_json_object(folder / "config.json");
}

}  // namespace

ModelConfig::ModelConfig(const std::filesystem::path& folder)
    : origin_((folder / "config.json").string() + ": "), values_(read_config_in(folder)) {}

json ModelConfig::get(const std::string& key, const json& usual) const {
  const auto found = values_.find(key);
  return found != values_.end() && !found->is_null() ? *found : usual;
}

ModelConfig ModelConfig::block(const std::string& key) const {
  ModelConfig inner = *this;
  inner.origin_ += key + ".";
  inner.values_ = get(key, json::object());
  expect(inner.values_.is_object(), key, "an object");
  return inner;
}

std::int64_t ModelConfig::size(const std::string& key, std::optional<std::int64_t> usual,
                               std::int64_t most) const {
  const json value = get(key, usual.value_or(0));
  expect(value.is_number_integer() && value >= 1 && value <= most, key,
         fmt::format("a whole number from 1 to {}", most));
  return value.get<std::int64_t>();
}

double ModelConfig::positive(const std::string& key, std::optional<double> usual) const {
  const json value = get(key, usual.value_or(0));
  expect(value.is_number() && value > 0, key, "a positive number");
  return value.get<double>();
}

bool ModelConfig::flag(const std::string& key) const {
  const json value = get(key, false);
  expect(value.is_boolean(), key, "true or false");
  return value.get<bool>();
}

void ModelConfig::only(const std::string& key, const json& value) const {
  expect(get(key, value) == value, key, value.dump());
}

void ModelConfig::only_keys(const std::vector<std::string>& keys) const {
  for (const auto& entry : values_.items()) {
    const bool known = std::ranges::find(keys, entry.key()) != keys.end();
    expect(known || !has(entry.key()), entry.key(), "left out, since this program lacks it");
  }
}

void ModelConfig::expect(bool holds, const std::string& key, const std::string& right) const {
  if (holds) return;
  throw zerort::InputError(fmt::format("{}{} is {}; it must be {}", origin_, key,
                                       has(key) ? get(key).dump() : "missing", right));
}

}  // namespace lm
