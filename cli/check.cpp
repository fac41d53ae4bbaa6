#include <fmt/core.h>

#include <algorithm>

#include "base/config/resolution.hpp"
#include "base/config/sharding.hpp"
#include "base/fail.hpp"
#include "base/groups.hpp"
#include "base/json.hpp"
#include "cli/commands.hpp"

namespace zerort::cli {
namespace {

/// One key, as `check` shows it.
struct CheckedKey {
  std::string_view path;
  std::string json;  ///< Empty if only the program or the run can say.
  std::string remark;
  bool in_effect = true;
};

std::string source_of(const cfg::Resolved& resolved) {
  if (!resolved.value && resolved.key->required) return "left to the program";
  if (resolved.was_auto) return "was \"auto\"";
  if (!resolved.entry) return resolved.is("compact") ? "derived" : "default";
  return resolved.entry->place.empty() ? "--set" : "";
}

class CheckedConfig {
 public:
  CheckedConfig(const Resolution& resolution, int ranks) {
    for (const cfg::Resolved& resolved : resolution.keys) {
      if (resolved.key->type.kind == cfg::Type::Kind::anything) continue;
      const std::string_view absent = resolved.key->required ? "" : "null";
      keys_.push_back({resolved.key->path,
                       resolved.value ? resolved.value->json : std::string(absent),
                       source_of(resolved), resolved.in_effect});
    }
    fill_batch_sizes(resolution.settings, ranks);
    fill_reduction(resolution.settings);
    if (resolution.settings.schedule.type == ScheduleType::constant) {
      at("scheduler.type") = {"scheduler.type", "", "none: the rate is constant"};
    }
  }

  void print_json() const {
    Json config = Json::object();
    for (const CheckedKey& key : keys_) {
      if (!key.json.empty()) at_path(config, std::string(key.path)) = Json::parse(key.json);
    }
    fmt::print("{}\n", json_text(config, 2));
  }

  void print_table() const {
    std::size_t width = 0;
    for (const CheckedKey& key : keys_) {
      if (key.in_effect) width = std::max(width, key.path.size());
    }
    for (const CheckedKey& key : keys_) {
      if (!key.in_effect) continue;
      const std::string value = key.json.empty() || key.json == "null" ? "-" : key.json;
      if (key.remark.empty()) {
        fmt::print("  {:{}}  {}\n", key.path, width, value);
      } else {
        fmt::print("  {:{}}  {:19}  {}\n", key.path, width, value, key.remark);
      }
    }
  }

 private:
  CheckedKey& at(std::string_view path) {
    return *std::ranges::find(keys_, path, &CheckedKey::path);
  }

  void fill_batch_sizes(const Settings& settings, int ranks) {
    const BatchSizes batch = resolve_batch(settings, ranks);
    const int data_ranks = Groups(0, 0, ranks, settings.tensor_parallel_size).data.size;
    const auto fill = [&](std::string_view path, std::int64_t size) {
      CheckedKey& key = at(path);
      if (key.json == "null" && key.remark == "default") key.remark = "derived";
      key.json = std::to_string(size);
    };
    fill("train_batch_size", batch.micro_batch_size * batch.micro_batches);
    fill("train_micro_batch_size_per_gpu", batch.micro_batch_size);
    fill("gradient_accumulation_steps", batch.micro_batches / data_ranks);
    // No whole number would agree with the other two sizes.
    if (const std::int64_t busy = batch.micro_batches % data_ranks; busy != 0) {
      CheckedKey& rounds = at("gradient_accumulation_steps");
      rounds.json.clear();
      rounds.remark = fmt::format("{} micro-batches: {} of {} ranks are idle in the last round",
                                  batch.micro_batches, data_ranks - busy, data_ranks);
    }
  }

  void fill_reduction(const Settings& settings) {
    const ReductionSettings& reduction = settings.reduction;
    if (reduction.algorithm == ReductionAlgorithm::automatic) {
      CheckedKey& algorithm = at("zerort.reduction.algorithm");
      algorithm.json = R"("ordered")";
      algorithm.remark = "default on one host; hierarchical on several";
    }
    if (reduction.average != Averaging::automatic) return;
    CheckedKey& average = at("zerort.reduction.average");
    average.json = R"("after")";
    if (reduction.algorithm == ReductionAlgorithm::native) {
      average.json.clear();
      average.remark = "in_collective on a 16-bit wire, a pre-multiplied sum on FP32";
    }
  }

  std::vector<CheckedKey> keys_;
};

void print_differences() {
  fmt::print(R"(
Deliberately unlike DeepSpeed:
  - Gradients accumulate in FP32, whatever data_types.grad_accum_dtype says.
  - bf16.immediate_grad_update defaults to true, at every stage.
  - Bucket and prefetch sizes are upper bounds; the engine may pick smaller ones.
  - The program passes gradients of the undivided micro-batch loss; the engine averages.
  - Given with the micro-batch size and without gradient_accumulation_steps,
    train_batch_size need not divide by the number of ranks.
)");
}

}  // namespace

Config ConfigArguments::load() const {
  Config config = Config::load(file);
  for (const std::string_view assignment : assignments) {
    const std::size_t equals = assignment.find('=');
    if (equals == std::string_view::npos) fail("--set {}: it must be KEY=VALUE", assignment);
    config.set(assignment.substr(0, equals), assignment.substr(equals + 1));
  }
  return config;
}

void check(const CheckArguments& arguments) {
  Resolution resolution = resolve(arguments.config.load());
  Settings& settings = resolution.settings;
  const int ranks = arguments.ranks ? *arguments.ranks : implied_world_size(settings);
  const CheckedConfig checked(resolution, ranks);
  const Sharding sharding = arguments.ranks ? resolve_sharding(settings, ranks) : Sharding{};
  if (!sharding.warning.empty()) settings.warnings.push_back(sharding.warning);

  std::FILE* const notes = arguments.json ? stderr : stdout;
  if (arguments.json) {
    checked.print_json();
  } else {
    fmt::print("{} on {} rank{}:\n", resolution.origin, ranks, ranks == 1 ? "" : "s");
    checked.print_table();
    print_differences();
    if (!settings.notes.empty() || !resolution.missing().empty()) fmt::print("\n");
  }
  for (const std::string& note : settings.notes) fmt::print(notes, "note: {}\n", note);
  for (const cfg::Key* key : resolution.missing()) {
    fmt::print(notes, "note: {} has no default, and is left to the program\n", key->path);
  }
  if (std::fflush(stdout) != 0) fail_errno("cannot write the output");
  for (const std::string& warning : settings.warnings) fmt::print(stderr, "warning: {}\n", warning);
}

}  // namespace zerort::cli
