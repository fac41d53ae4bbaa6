#include "zerort/config.hpp"

#include <cstdio>
#include <utility>

#include "base/config/entries.hpp"
#include "base/config/keys.hpp"
#include "base/config/resolution.hpp"
#include "base/fail.hpp"

namespace zerort {
namespace {

/// One byte more than a config may have, at most: the file may be endless.
std::string read_config_file(const std::filesystem::path& file) {
  const auto close = [](std::FILE* stream) { std::fclose(stream); };
  const std::string action = "cannot read " + file.string();
  const std::unique_ptr<std::FILE, decltype(close)> stream(std::fopen(file.c_str(), "rb"), close);
  if (!stream) fail_errno<InputError>(action);
  std::string bytes(cfg::kMaxDocumentBytes + 1, '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), stream.get()));
  if (std::ferror(stream.get()) != 0) fail_errno<InputError>(action);
  return bytes;
}

void assign(cfg::Entries& entries, cfg::Assignment assignment) {
  std::erase_if(entries.by_path,
                [&](const auto& entry) { return cfg::is_within(entry.first, assignment.path); });
  entries.by_path.merge(assignment.entries.by_path);
  for (std::string& warning : assignment.entries.warnings) {
    entries.warnings.push_back(std::move(warning));
  }
}

}  // namespace

Config::Config() : source_(std::make_shared<Source>()) {}

Config Config::load(const std::filesystem::path& file) {
  return parse(read_config_file(file), file.string());
}

Config Config::parse(std::string_view text, std::string_view origin) {
  Config config;
  config.source_ = std::make_shared<Source>(
      Source{.origin = std::string(origin),
             .given = cfg::entries_of_document(cfg::parse_document(text, origin), origin)});
  return config;
}

Config& Config::set(std::string_view key, std::string_view value) {
  cfg::Assignment assignment = cfg::assignment_of(key, value);
  // What is set stands for as much as what it replaces did.
  std::string reach = assignment.path;
  for (const auto& [path, entry] : source_->given.by_path) {
    if (cfg::is_within(path, assignment.path) && entry.block.size() < reach.size()) {
      reach = entry.block;
    }
  }
  for (auto& [path, entry] : assignment.entries.by_path) entry.block = reach;
  auto source = std::make_shared<Source>(*source_);
  assign(source->given, std::move(assignment));
  source_ = std::move(source);
  return *this;
}

Config& Config::supply(std::string_view key, std::string_view value) {
  cfg::Assignment assignment = cfg::assignment_of(key, value);
  if (cfg::is_block(assignment.path)) {
    for (auto& [path, entry] : assignment.entries.by_path) entry.block = assignment.path;
  }
  auto source = std::make_shared<Source>(*source_);
  assign(source->supplied, std::move(assignment));
  source_ = std::move(source);
  return *this;
}

std::optional<std::string> Config::get(std::string_view key) const {
  if (cfg::find_key(key) == nullptr) fail("\"{}\" is not the full, current name of a key", key);
  const Resolution resolution = resolve(*this);
  const cfg::Resolved* resolved = resolution.find(key);
  if (resolved == nullptr || !resolved->value) return std::nullopt;
  return resolved->value->text;
}

int Config::stage() const { return resolve(*this).settings.zero.stage; }
DType Config::dtype() const { return resolve(*this).settings.dtype; }
DeviceKind Config::device() const { return resolve(*this).settings.device; }
int Config::tensor_parallel_size() const { return resolve(*this).settings.tensor_parallel_size; }
bool Config::tensor_parallel_overlap() const {
  return resolve(*this).settings.tensor_parallel_overlap;
}

}  // namespace zerort
