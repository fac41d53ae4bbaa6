// The rules that span several keys.
#include <fmt/format.h>

#include <algorithm>

#include "base/config/resolution.hpp"
#include "base/fail.hpp"

namespace zerort::cfg {
namespace {

[[noreturn]] void contradiction(const Resolution& config, std::string_view first,
                                std::string_view second, std::string_view rule) {
  fail("{} and {}; {}", config.find(first)->describe(), config.find(second)->describe(), rule);
}

/// Gives a key the value that other keys lead to.
void derive(Resolution& config, std::string_view path, std::string_view json) {
  Resolved& resolved = *config.find(path);
  resolved.value = value_of(parse_value(json, path), resolved.key->type);
  resolved.key->store(config.settings, *resolved.value);
}

void reconcile_batch_sizes(Resolution& config) {
  Settings& settings = config.settings;
  // What the program supplies never makes a third size that contradicts the config's own.
  const auto withdraw = [&](std::string_view path, std::optional<std::int64_t>& size) {
    Resolved& resolved = *config.find(path);
    if (resolved.supplied && settings.train_batch_size && settings.micro_batch_size &&
        settings.accumulation_steps) {
      resolved = {.key = resolved.key, .was_auto = resolved.was_auto, .in_effect = true};
      size.reset();
    }
  };
  withdraw("train_batch_size", settings.train_batch_size);
  withdraw("gradient_accumulation_steps", settings.accumulation_steps);
  withdraw("train_micro_batch_size_per_gpu", settings.micro_batch_size);

  if (config.find("train_micro_batch_size_per_gpu")->was_auto && !settings.micro_batch_size &&
      !(settings.train_batch_size && settings.accumulation_steps)) {
    derive(config, "train_micro_batch_size_per_gpu", "1");
  }
  if (config.find("gradient_accumulation_steps")->was_auto && !settings.accumulation_steps &&
      !(settings.train_batch_size && settings.micro_batch_size)) {
    derive(config, "gradient_accumulation_steps", "1");
  }
}

void reconcile_precision(Resolution& config) {
  Resolved& bf16 = *config.find("bf16.enabled");
  Resolved& fp16 = *config.find("fp16.enabled");
  if (!bf16.is("true") || !fp16.is("true")) return;
  if (bf16.supplied == fp16.supplied) {
    contradiction(config, "bf16.enabled", "fp16.enabled", "only one of them can be true");
  }
  // The program's preference yields to the config's.
  derive(config, bf16.supplied ? "bf16.enabled" : "fp16.enabled", "false");
  config.settings.dtype = bf16.supplied ? DType::f16 : DType::bf16;
}

void reconcile_state(Resolution& config) {
  Settings& settings = config.settings;
  std::vector<std::string_view> askers;
  if (settings.bf16_masters) askers.emplace_back("bf16.bf16_master_weights_and_grads");
  if (settings.bf16_moments) askers.emplace_back("bf16.bf16_optimizer_states");
  if (askers.empty() || settings.dtype != DType::bf16) return;
  if (!config.find("zerort.state")->entry) derive(config, "zerort.state", "compact");
  settings.notes.push_back(
      fmt::format("{}: {}", fmt::join(askers, ", "),
                  settings.state == StateKind::compact
                      ? "zerort.state is compact, which is smaller than BF16 state"
                      : "no effect here; zerort.state is given as full"));
}

void reconcile_offload(Resolution& config) {
  Settings& settings = config.settings;
  std::vector<std::string> idle;
  const auto check = [&](const std::string& block, Medium& medium) {
    const Resolved& device = *config.find(block + ".device");
    const Resolved& path = *config.find(block + ".nvme_path");
    if (!device.in_effect) medium = Medium::device;
    if (medium == Medium::host && settings.device == DeviceKind::cpu) idle.push_back(block);
    if (medium != Medium::disk) return;
    if (!path.value || path.value->text.empty() || path.value->text.find('\0') != std::string::npos)
      contradiction(config, device.key->path, path.key->path,
                    "it must name a folder for the files");
  };
  check("zero_optimization.offload_optimizer", settings.zero.offload_optimizer);
  check("zero_optimization.offload_param", settings.zero.offload_param);
  if (idle.empty()) return;
  settings.notes.push_back(
      fmt::format("{}: no effect when training on the CPU, where all is in host memory",
                  fmt::join(idle, ", ")));
}

void reconcile_sharding(Resolution& config) {
  Settings& settings = config.settings;
  ZeroSettings& zero = settings.zero;
  zero.reduce_bucket_size = std::max<std::int64_t>(1, zero.reduce_bucket_size);
  if (zero.hpz_partition_size > 1 && zero.weights_ranks != kAllRanks) {
    settings.notes.emplace_back(
        "zero_optimization.zero_hpz_partition_size: no effect here; zerort.sharding.weights is "
        "given");
  }
  settings.tensor_parallel_size = std::max(1, settings.tensor_parallel_size);
  if (settings.tensor_parallel_overlap && settings.tensor_parallel_size == 1) {
    settings.notes.emplace_back(
        "tensor_parallel.tp_overlap_comm: no effect here; tensor_parallel.autotp_size is off");
  }
}

void reconcile_reduction(Resolution& config) {
  constexpr std::string_view kAlgorithm = "zerort.reduction.algorithm";
  constexpr std::string_view kAverage = "zerort.reduction.average";
  Settings& settings = config.settings;
  const ReductionSettings& reduction = settings.reduction;
  if (reduction.average == Averaging::before || reduction.average == Averaging::in_collective) {
    if (reduction.algorithm == ReductionAlgorithm::automatic) derive(config, kAlgorithm, "native");
    if (reduction.algorithm != ReductionAlgorithm::native) {
      contradiction(config, kAverage, kAlgorithm,
                    "that average needs the algorithm native or auto");
    }
  }
  if (reduction.sum_over_ranks && reduction.average != Averaging::automatic &&
      reduction.average != Averaging::after) {
    contradiction(config, "gradient_allreduce_op", kAverage,
                  "a sum over ranks needs the average after or auto");
  }
  if (reduction.communication_type && settings.zero.stage >= 2 &&
      reduction.algorithm != ReductionAlgorithm::native) {
    settings.notes.emplace_back(
        "communication_data_type: no effect here; unless zerort.reduction.algorithm is native, "
        "stages 2 and 3 send gradients as they are and sum them in FP32");
  }
}

void reconcile_optimizer(Resolution& config) {
  OptimizerSettings& optimizer = config.settings.optimizer;
  if (optimizer.nesterov && optimizer.momentum == 0) {
    contradiction(config, "optimizer.params.nesterov", "optimizer.params.momentum",
                  "Nesterov's method needs a momentum above 0");
  }
  if (optimizer.nesterov && optimizer.dampening != 0) {
    contradiction(config, "optimizer.params.nesterov", "optimizer.params.dampening",
                  "Nesterov's method needs a dampening of 0");
  }
  if (optimizer.min_coeff > optimizer.max_coeff) {
    contradiction(config, "optimizer.params.min_coeff", "optimizer.params.max_coeff",
                  "the first must not exceed the second");
  }
  if (optimizer.type == OptimizerType::muon) {
    const Resolved& lr = *config.find("optimizer.params.lr");
    if (lr.entry && !config.find("optimizer.params.adam_lr")->entry) {
      derive(config, "optimizer.params.adam_lr", lr.value->json);
    }
    optimizer.muon_lr = optimizer.muon_lr.value_or(optimizer.lr);
  }

  const Resolved* torch_adam = config.find("optimizer.params.torch_adam");
  const Resolved& decay = *config.find("optimizer.params.weight_decay");
  const bool decoupled = optimizer.type == OptimizerType::adamw ||
                         (optimizer.type == OptimizerType::adam && optimizer.adam_w_mode);
  if (torch_adam != nullptr && torch_adam->is("true") && decoupled && !decay.entry &&
      !decay.was_auto) {
    derive(config, "optimizer.params.weight_decay", "0.01");
    config.settings.notes.emplace_back(
        "optimizer.params.weight_decay is left out beside torch_adam, so it is PyTorch's 0.01");
  }
}

void reconcile_schedule(Resolution& config) {
  Settings& settings = config.settings;
  const ScheduleSettings& schedule = settings.schedule;
  Resolved* peak = config.find("scheduler.params.warmup_max_lr");
  if (schedule.type == ScheduleType::warmup_decay && !peak->entry) {
    settings.warnings.push_back(fmt::format(
        "scheduler.params.warmup_max_lr has no value, so WarmupDecayLR peaks at {}, as in "
        "DeepSpeed, whatever optimizer.params.lr ({}) says",
        peak->value->json, settings.optimizer.lr));
  }
  // Each of Muon's two rates warms up to itself, which no one value says.
  if (schedule.type == ScheduleType::warmup && !peak->entry && settings.optimizer.muon_lr) {
    peak->value.reset();
  }
  const Resolved* total = config.find("scheduler.params.total_num_steps");
  if (total != nullptr && total->value && schedule.total_num_steps < schedule.warmup_num_steps) {
    settings.warnings.push_back(
        fmt::format("{}, fewer than the {} of scheduler.params.warmup_num_steps", total->describe(),
                    schedule.warmup_num_steps));
  }
}

void check_job_name(const Resolution& config, const std::string& block) {
  const Resolved& name = *config.find(block + ".job_name");
  if (!name.in_effect || !name.value) return;
  const std::string& text = name.value->text;
  if (text.starts_with('/') || ('/' + text + '/').find("/../") != std::string::npos ||
      text.find('\0') != std::string::npos) {
    fail("{}; it must name a folder within {}.output_path", name.describe(), block);
  }
}

/// Keeps the places of the keys that can be checked only once the ranks are known.
void record_places(Resolution& config) {
  const auto place_of_first = [&](std::initializer_list<std::string_view> paths) -> std::string {
    for (const std::string_view path : paths) {
      const Resolved& resolved = *config.find(path);
      if (!resolved.entry) continue;
      return resolved.entry->place.empty() ? "" : resolved.entry->place + ": ";
    }
    return "";
  };
  config.settings.batch_place = place_of_first(
      {"train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"});
  config.settings.tensor_parallel_place = place_of_first({"tensor_parallel.autotp_size"});
}

}  // namespace

void reconcile(Resolution& resolution) {
  reconcile_batch_sizes(resolution);
  record_places(resolution);
  reconcile_precision(resolution);
  reconcile_state(resolution);
  reconcile_offload(resolution);
  reconcile_sharding(resolution);
  reconcile_reduction(resolution);
  reconcile_optimizer(resolution);
  reconcile_schedule(resolution);
  check_job_name(resolution, "tensorboard");
  check_job_name(resolution, "csv_monitor");
  if (resolution.settings.steps_per_print == 0) resolution.settings.steps_per_print.reset();
}

}  // namespace zerort::cfg
