#include "base/config/resolution.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/config/text.hpp"
#include "base/fail.hpp"

namespace zerort {
namespace cfg {
namespace {

std::optional<Value> default_of(const Key& key) {
  if (key.fallback.empty()) return std::nullopt;
  return value_of(parse_value(key.fallback, key.path), key.type);
}

bool lists(std::string_view words, std::string_view word) {
  const auto listed = words_of(words);
  return std::ranges::find(listed, word) != listed.end();
}

class Resolver {
 public:
  Resolver(const std::string& origin, const Entries& given, const Entries& supplied)
      : given_(given), supplied_(supplied), result_{.origin = origin} {}

  Resolution run() && {
    Settings& settings = result_.settings;
    settings.warnings = given_.warnings;
    settings.warnings.insert(settings.warnings.end(), supplied_.warnings.begin(),
                             supplied_.warnings.end());
    for (const Key& key : all_keys()) {
      if (holds(key.only)) add(choose(key));
    }
    if (!refusals_.empty()) fail("{}", fmt::join(refusals_, "\n"));
    check_types_are_named();
    reconcile(result_);
    // The default is for showing: a World starts with the same, and the program may have changed
    // it.
    if (!result_.find("zerort.timeout_seconds")->entry) settings.timeout_seconds.reset();
    note_auto_values();
    note_idle_keys();
    for (const Resolved& resolved : result_.keys) {
      if (!resolved.in_effect || resolved.key->may_differ) continue;
      settings.description.push_back(fmt::format("{} = {}", resolved.key->path,
                                                 resolved.value ? resolved.value->json : "null"));
    }
    return std::move(result_);
  }

 private:
  bool holds(const Condition& condition) const {
    if (condition.path.empty()) return true;
    const Resolved* other = result_.find(condition.path);
    return other != nullptr && other->value && lists(condition.values, other->value->text);
  }

  Resolved choose(const Key& key) const {
    const Entry* given = given_.find(key.path);
    const Entry* supplied = supplied_.find(key.path);
    Resolved resolved{.key = &key, .was_auto = given != nullptr && !given->value};
    if (given != nullptr && given->value) {
      resolved.entry = *given;
    } else if (supplied != nullptr && supplied->value &&
               (resolved.was_auto || !given_.displace(supplied->block, key.path))) {
      resolved.entry = *supplied;
      resolved.supplied = true;
    }
    resolved.value = resolved.entry ? resolved.entry->value : default_of(key);
    resolved.in_effect = key.fate == Fate::honoured && holds(key.needs);
    return resolved;
  }

  void add(Resolved resolved) {
    const Key& key = *resolved.key;
    if (key.fate != Fate::honoured && !resolved.entry && !resolved.was_auto) return;
    if (const std::string_view reason = refusal_of(resolved); !reason.empty()) {
      refusals_.push_back(fmt::format("{}, which is refused: {}", resolved.describe(), reason));
      return;
    }
    if (key.fate == Fate::warned && is_on(resolved)) {
      result_.settings.warnings.push_back(fmt::format(
          "{} is ignored, though it changes how DeepSpeed trains: {}", key.path, key.help));
    }
    if (resolved.value && key.store != nullptr) key.store(result_.settings, *resolved.value);
    // Settings leave such a member unset; the value is for showing.
    if (!resolved.value && !key.follows.empty()) {
      if (const Resolved* leader = result_.find(key.follows)) resolved.value = leader->value;
    }
    result_.keys.push_back(std::move(resolved));
  }

  static bool is_on(const Resolved& resolved) {
    const std::optional<Value> harmless = default_of(*resolved.key);
    return resolved.entry && (!harmless || harmless->json != resolved.value->json);
  }

  static std::string_view refusal_of(const Resolved& resolved) {
    if (!resolved.entry) return {};
    const Key& key = *resolved.key;
    if (key.fate != Fate::refused) {
      return lists(key.refused_choices, resolved.value->text) ? key.refusal : "";
    }
    return is_on(resolved) ? key.help : "";
  }

  /// DeepSpeed drops such a block without a word, which nobody means.
  void check_types_are_named() {
    const Resolved& optimizer = *result_.find("optimizer.type");
    if (!optimizer.entry && !optimizer.was_auto) {
      result_.settings.notes.emplace_back(
          "optimizer.type is given by neither the config nor the program: using AdamW");
    }
    if (!result_.find("scheduler.type")->value && given_.has_block("scheduler")) {
      result_.settings.warnings.emplace_back(
          "the scheduler block has no type, so the learning rate is constant");
    }
  }

  void note_auto_values() {
    std::vector<std::string> values;
    for (const Resolved& resolved : result_.keys) {
      if (resolved.was_auto && resolved.in_effect && resolved.value && !resolved.is("auto")) {
        values.push_back(fmt::format("{} = {}{}", resolved.key->path, resolved.value->json,
                                     resolved.supplied ? " (from the program)" : ""));
      }
    }
    if (values.empty()) return;
    result_.settings.notes.push_back(fmt::format("\"auto\" became {}", fmt::join(values, ", ")));
  }

  /// Why a key that the config gives changes nothing; empty if it does.
  std::string idle_reason(std::string_view path) const {
    if (const Resolved* resolved = result_.find(path)) {
      const Key& key = *resolved->key;
      if (key.fate == Fate::no_effect) return std::string(key.help);
      if (key.fate != Fate::honoured) return is_on(*resolved) ? "" : "the feature is off";
      return resolved->in_effect ? "" : "it applies only where " + key.needs.describe();
    }
    const Resolved& type = *result_.find(find_key(path)->only.path);
    if (!type.value) return fmt::format("there is no {}", type.key->path);
    return fmt::format("{} does not take it", type.value->text);
  }

  /// One note for all the keys that share a reason.
  void note_idle_keys() {
    std::vector<std::pair<std::string, std::string>> paths_by_reason;
    for (const auto& [path, entry] : given_.by_path) {
      std::string reason = idle_reason(path);
      if (reason.empty()) continue;
      const auto group = std::ranges::find_if(
          paths_by_reason, [&](const auto& known) { return known.first == reason; });
      if (group == paths_by_reason.end()) {
        paths_by_reason.emplace_back(std::move(reason), path);
      } else {
        group->second += ", " + path;
      }
    }
    for (const auto& [reason, paths] : paths_by_reason) {
      result_.settings.notes.push_back(fmt::format("{}: no effect here; {}", paths, reason));
    }
  }

  const Entries& given_;
  const Entries& supplied_;
  Resolution result_;
  std::vector<std::string> refusals_;
};

}  // namespace

std::string Resolved::describe() const {
  if (entry) return entry->describe();
  return fmt::format("{} is {}", key->path, value ? value->json : "left out");
}

}  // namespace cfg

const cfg::Resolved* Resolution::find(std::string_view path) const {
  const auto found = std::ranges::find(keys, path, [](const auto& each) { return each.key->path; });
  return found == keys.end() ? nullptr : &*found;
}

cfg::Resolved* Resolution::find(std::string_view path) {
  return const_cast<cfg::Resolved*>(std::as_const(*this).find(path));
}

std::vector<const cfg::Key*> Resolution::missing() const {
  std::vector<const cfg::Key*> result;
  for (const cfg::Resolved& resolved : keys) {
    if (resolved.key->required && !resolved.value) result.push_back(resolved.key);
  }
  return result;
}

Resolution resolve(const Config& config) {
  const Config::Source& source = *config.source_;
  return cfg::Resolver(source.origin, source.given, source.supplied).run();
}

Settings settings_of(const Config& config) {
  Resolution resolution = resolve(config);
  for (const cfg::Key* key : resolution.missing()) {
    fail("{}: {} has no default, and neither the config nor the program gives it; it must be {}",
         resolution.origin, key->path, key->type.describe());
  }
  return std::move(resolution.settings);
}

}  // namespace zerort
