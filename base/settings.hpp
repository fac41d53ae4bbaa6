// A config after reading: typed, checked, and with its defaults filled in.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "zerort/config.hpp"

namespace zerort {

/// In the place of a group's number of ranks.
inline constexpr int kAllRanks = 0;
inline constexpr int kRanksOfHost = -1;

/// Where state is kept: the device that trains, the host's memory beside it, or files. In the order
/// of DeepSpeed's words for them: none, cpu and nvme.
enum class Medium : std::uint8_t { device, host, disk };

/// Sizes count elements, and each is an upper bound.
struct ZeroSettings {
  int stage = 0;
  /// How many consecutive ranks of the job shard each, at the stages that shard it.
  int weights_ranks = kAllRanks;
  int sums_ranks = kAllRanks;
  std::int64_t hpz_partition_size = 1;
  std::int64_t reduce_bucket_size = 500'000'000;
  std::int64_t prefetch_bucket_size = 50'000'000;
  std::int64_t param_persistence_threshold = 100'000;
  std::int64_t model_persistence_threshold = INT64_MAX;
  std::int64_t max_live_parameters = 1'000'000'000;
  /// Unset, communication overlaps wherever that gains time: on a GPU, and between hosts.
  std::optional<bool> overlap_comm;
  /// As the config asks. The CPU is its own host.
  Medium offload_optimizer = Medium::device;
  Medium offload_param = Medium::device;
  std::string optimizer_path;
  std::string param_path;

  bool uses_disk() const {
    return offload_optimizer == Medium::disk || offload_param == Medium::disk;
  }
};

enum class OptimizerType : std::uint8_t { adam, adamw, sgd, adagrad, lion, lamb, muon };

/// Each member holds the default of `type` where the config gives none.
struct OptimizerSettings {
  OptimizerType type = OptimizerType::adamw;
  double lr = 1e-3;
  double weight_decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  bool bias_correction = true;
  bool adam_w_mode = true;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  bool maximize = false;
  double max_coeff = 10;
  double min_coeff = 0.01;
  /// Both are set under Muon, whose betas and eps are those of the parameters left to AdamW.
  std::optional<double> muon_lr;
  std::optional<double> adam_lr;
};

enum class ScheduleType : std::uint8_t {
  constant,
  warmup,
  warmup_decay,
  warmup_cosine,
  one_cycle,
  range_test
};
enum class WarmupType : std::uint8_t { log, linear };

struct OneCycleSettings {
  double min_lr = 0;
  double max_lr = 0;
  std::int64_t first_step_size = 2000;
  std::optional<std::int64_t> second_step_size;  ///< Unset, as the first.
  std::int64_t first_stair_count = 0;
  std::optional<std::int64_t> second_stair_count;  ///< Unset, as the first.
  std::int64_t decay_step_size = 0;
  double decay_lr_rate = 0;
  bool cycle_momentum = true;
  double min_momentum = 0.8;
  double max_momentum = 0.9;
  double decay_momentum_rate = 0;
};

struct RangeTestSettings {
  double min_lr = 1e-3;
  std::int64_t step_size = 2000;
  double step_rate = 1;
  bool staircase = false;
};

struct ScheduleSettings {
  ScheduleType type = ScheduleType::constant;
  WarmupType warmup_type = WarmupType::log;
  std::int64_t warmup_num_steps = 1000;
  std::int64_t total_num_steps = 0;
  double warmup_min_lr = 0;
  std::optional<double> warmup_max_lr;  ///< Unset, the optimizer's rate.
  double warmup_min_ratio = 0;
  double cos_min_ratio = 1e-4;
  OneCycleSettings one_cycle;
  RangeTestSettings range_test;
};

struct LossScaleSettings {
  double loss_scale = 0;  ///< 0 is dynamic.
  int initial_scale_power = 16;
  std::int64_t loss_scale_window = 1000;
  std::int64_t hysteresis = 2;
  bool consecutive_hysteresis = false;
  double min_loss_scale = 1;
};

enum class ReductionAlgorithm : std::uint8_t { automatic, ordered, hierarchical, native };
enum class Averaging : std::uint8_t { automatic, after, before, in_collective, tokens };

struct ReductionSettings {
  ReductionAlgorithm algorithm = ReductionAlgorithm::automatic;
  Averaging average = Averaging::automatic;
  std::optional<DType> communication_type;
  bool prescale_gradients = false;
  double predivide_factor = 1;
  bool sum_over_ranks = false;  ///< `gradient_allreduce_op` is "sum".
};

enum class StateKind : std::uint8_t { full, compact };
constexpr std::string_view name_of(StateKind state) {
  return state == StateKind::full ? "full" : "compact";
}

/// One of DeepSpeed's blocks `tensorboard` and `csv_monitor`.
struct MonitorSettings {
  bool enabled = false;
  std::string output_path;
  std::string job_name;
};

struct Settings {
  std::optional<std::int64_t> train_batch_size;
  std::optional<std::int64_t> micro_batch_size;
  std::optional<std::int64_t> accumulation_steps;
  /// How errors begin that only the number of ranks reveals, such as "ds_config.json:7: ". The
  /// batch's is that of the first of its three sizes that is given.
  std::string batch_place;
  std::string tensor_parallel_place;

  DType dtype = DType::f32;
  std::optional<DType> buffer_dtype;
  bool immediate_grad_update = true;
  StateKind state = StateKind::full;
  /// DeepSpeed's two ways of asking for less memory, which `state` has taken into account.
  bool bf16_masters = false;
  bool bf16_moments = false;
  double gradient_clipping = 1;  ///< 0 is off.
  DeviceKind device = DeviceKind::cpu;
  /// Unset, the world's.
  std::optional<double> timeout_seconds;
  bool check_collectives = false;
  /// In bytes. Unset, what is available.
  std::optional<std::int64_t> host_memory;
  int tensor_parallel_size = 1;
  bool tensor_parallel_overlap = false;
  std::optional<std::int64_t> steps_per_print;
  bool wall_clock_breakdown = false;
  std::string profile_path;  ///< `zerort.profile`; empty is off.
  MonitorSettings tensorboard;
  MonitorSettings csv_monitor;

  ZeroSettings zero;
  OptimizerSettings optimizer;
  ScheduleSettings schedule;
  LossScaleSettings fp16;
  ReductionSettings reduction;

  /// What the start-up log says of the config.
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
  /// A "key = value" line for each setting that has an effect, for ranks to compare.
  std::vector<std::string> description;
};

/// The settings that an engine starts with. Throws InputError if keys contradict each other, or if
/// a value that has no default is missing.
Settings settings_of(const Config& config);

struct BatchSizes {
  std::int64_t micro_batch_size = 1;
  std::int64_t micro_batches = 1;  ///< In a step, over all data-parallel ranks.
};

/// Throws InputError if the batch sizes, or the tensor-parallel size, cannot hold on `world_size`
/// ranks.
BatchSizes resolve_batch(const Settings& settings, int world_size);

/// The number of ranks that three batch sizes imply; with fewer, one data-parallel rank's worth.
int implied_world_size(const Settings& settings);

}  // namespace zerort
