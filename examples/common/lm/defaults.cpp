#include "common/lm/defaults.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <string>

namespace lm {
namespace {

/// Either batch size, if the file gives it, settles the other. A supplied total gives way to the
/// file's gradient_accumulation_steps.
void supply_batch_sizes(zerort::Config& config) {
  constexpr std::string_view kMicro = "train_micro_batch_size_per_gpu";
  if (config.get("train_batch_size")) return;
  const std::optional<std::string> before = config.get(kMicro);
  const bool was_open = config.supply(kMicro, "4").get(kMicro) != before;
  if (was_open) config.supply("train_batch_size", "32");
}

void supply_optimizer(zerort::Config& config, bool fine_tuning) {
  const std::string params = fmt::format(
      R"({{"lr": {}, "betas": [0.9, 0.95], "weight_decay": 0.1}})", fine_tuning ? 1e-4 : 3e-3);
  config.supply("optimizer", R"({"params": )" + params + "}").supply("optimizer.type", "AdamW");
}

void supply_schedule(zerort::Config& config, std::int64_t steps) {
  if (!config.get("scheduler.type")) return;
  const std::string params = fmt::format(R"({{"warmup_num_steps": {}, "warmup_max_lr": {}}})",
                                         std::clamp<std::int64_t>(steps / 20, 2, 1000),
                                         config.get("optimizer.params.lr").value_or("null"));
  config.supply("scheduler", R"({"params": )" + params + "}")
      .supply("scheduler.params.total_num_steps", std::to_string(std::max<std::int64_t>(steps, 1)));
}

}  // namespace

zerort::Config with_defaults(zerort::Config config, const Options& options) {
  supply_batch_sizes(config);
  supply_optimizer(config, !options.model.empty());
  supply_schedule(config, options.steps);
  return config;
}

}  // namespace lm
