#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

namespace lm {

/// A Hugging Face config.json, or a block of it. A key that is null counts as left out, and one
/// with no `usual` value must be given. Each InputError names the file, the key and what is right.
class ModelConfig {
 public:
  explicit ModelConfig(const std::filesystem::path& folder);

  bool has(const std::string& key) const { return !get(key).is_null(); }
  nlohmann::json get(const std::string& key, const nlohmann::json& usual = nullptr) const;
  /// Empty if it is left out.
  ModelConfig block(const std::string& key) const;

  std::int64_t size(const std::string& key, std::optional<std::int64_t> usual = std::nullopt,
                    std::int64_t most = 1 << 24) const;
  double positive(const std::string& key, std::optional<double> usual = std::nullopt) const;
  /// False if it is left out.
  bool flag(const std::string& key) const;

  /// Throws if the key has any other value.
  void only(const std::string& key, const nlohmann::json& value) const;
  /// Throws if there is any other key.
  void only_keys(const std::vector<std::string>& keys) const;
  /// Throws "KEY is VALUE; it must be `right`" unless `holds`.
  void expect(bool holds, const std::string& key, const std::string& right) const;

 private:
  /// What comes before a key in a message: the file, and the enclosing blocks.
  std::string origin_;
  nlohmann::json values_;
};

}  // namespace lm
