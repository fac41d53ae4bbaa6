// The keys of batches, precision, ZeRO, reduction and logging, and the other names of keys.
#include "base/config/keys.hpp"

#include "base/config/key_rows.hpp"

namespace zerort::cfg {
namespace rows {
namespace {

template <auto Member>
constexpr Key::Store kZero = into<&Settings::zero, Member>;
template <auto Member>
constexpr Key::Store kScaling = into<&Settings::fp16, Member>;
template <auto Member>
constexpr Key::Store kReduction = into<&Settings::reduction, Member>;
template <auto Member>
constexpr Key::Store kTensorBoard = into<&Settings::tensorboard, Member>;
template <auto Member>
constexpr Key::Store kCsv = into<&Settings::csv_monitor, Member>;

template <DType Enabled>
void store_model_type(Settings& settings, const Value& value) {
  if (value.integer != 0) settings.dtype = Enabled;
}

constexpr Type kDataType = choice("fp32 bf16 fp16");
constexpr Type kGroupSize{
    .kind = Type::Kind::integer, .low = 1, .high = INT_MAX, .choices = "all host"};
constexpr Condition kBf16{"bf16.enabled", "true"};
constexpr Condition kFp16{"fp16.enabled", "true"};
constexpr Condition kSharded{"zero_optimization.stage", "1 2 3"};
constexpr Condition kSumsSharded{"zero_optimization.stage", "2 3"};
constexpr Condition kStage3{"zero_optimization.stage", "3"};
constexpr Condition kOptimizerOnDisk{"zero_optimization.offload_optimizer.device", "nvme"};
constexpr Condition kWeightsOnDisk{"zero_optimization.offload_param.device", "nvme"};
constexpr Condition kAverageBefore{"zerort.reduction.average", "before"};
constexpr Condition kTensorBoardOn{"tensorboard.enabled", "true"};
constexpr Condition kCsvOn{"csv_monitor.enabled", "true"};
constexpr std::string_view kOutputPath =
    "Where the job's folder is made. Empty is the current folder.";
constexpr std::string_view kJobName = "The name of the job's folder.";
constexpr std::string_view kNvmePath =
    "A folder on a local disk. The files in it have no names, and go with the job.";

// clang-format off
constexpr Row kEngineRows[] = {
    honoured("train_batch_size", integer(1), "", into<&Settings::train_batch_size>,
             "Samples in a step, over all ranks. Two of the three batch sizes give the third."),
    honoured("train_micro_batch_size_per_gpu", integer(1), "", into<&Settings::micro_batch_size>,
             "Samples in one forward and backward pass on one rank; 1 if nothing else fixes it."),
    honoured("gradient_accumulation_steps", integer(1), "", into<&Settings::accumulation_steps>,
             "Micro-batches in a step on each rank; 1 if nothing else fixes it."),
    honoured("gradient_clipping", kReal, "1", into<&Settings::gradient_clipping>,
             "The largest global gradient norm; 0 turns clipping off."),
    honoured("steps_per_print", kCount, "", into<&Settings::steps_per_print>,
             "Log progress every so many steps; never if left out or 0."),
    honoured("wall_clock_breakdown", kTruthy, "false", into<&Settings::wall_clock_breakdown>,
             "Log the time spent in each phase of a step, and give it to the monitors."),

    honoured("bf16.enabled", kFlag, "false", store_model_type<DType::bf16>,
             "Weights and gradients are BF16. With neither this nor fp16 they are FP32."),
    honoured("bf16.immediate_grad_update", kFlag, "true", into<&Settings::immediate_grad_update>,
             "Add each gradient into FP32 as soon as it is ready. False holds them until the "
             "backward pass ends: the same bits, more memory."),
    honoured("bf16.bf16_master_weights_and_grads", kFlag, "false", into<&Settings::bf16_masters>,
             "True selects compact state, unless zerort.state is given.").needing(kBf16),
    honoured("bf16.bf16_optimizer_states", kFlag, "false", into<&Settings::bf16_moments>,
             "True selects compact state, unless zerort.state is given.").needing(kBf16),
    honoured("fp16.enabled", kFlag, "false", store_model_type<DType::f16>,
             "Weights and gradients are FP16, and the loss is scaled."),
    honoured("fp16.loss_scale", {.kind = Type::Kind::real, .high = 1e38}, "0",
             kScaling<&LossScaleSettings::loss_scale>,
             "A fixed loss scale, or 0 for a dynamic one.").needing(kFp16),
    honoured("fp16.initial_scale_power", integer(0, 127), "16",
             kScaling<&LossScaleSettings::initial_scale_power>,
             "A dynamic scale starts at 2 to this power.").needing(kFp16),
    honoured("fp16.loss_scale_window", kPositiveCount, "1000",
             kScaling<&LossScaleSettings::loss_scale_window>,
             "The scale doubles after this many steps without an overflow.").needing(kFp16),
    honoured("fp16.hysteresis", kCount, "2", kScaling<&LossScaleSettings::hysteresis>,
             "The scale halves from this overflow on, counted since it last doubled.")
        .needing(kFp16),
    honoured("fp16.consecutive_hysteresis", kFlag, "false",
             kScaling<&LossScaleSettings::consecutive_hysteresis>,
             "Restart that count after every step without an overflow.").needing(kFp16),
    honoured("fp16.min_loss_scale", kReal, "1", kScaling<&LossScaleSettings::min_loss_scale>,
             "The lowest scale; an overflow there is an error.").needing(kFp16),

    honoured("data_types.buffer_dtype", kDataType, "", into<&Settings::buffer_dtype>,
             "The type of a PyTorch module's floating-point buffers. Left out, they are cast with "
             "its parameters."),

    honoured("zero_optimization.stage", integer(0, 3), "0", kZero<&ZeroSettings::stage>,
             "What is sharded: nothing (0), optimizer state (1), gradients too (2), weights too (3)."),
    honoured("zero_optimization.reduce_bucket_size", kSize, "5e8",
             kZero<&ZeroSettings::reduce_bucket_size>,
             "About the most elements that are reduced at once. The engine may pick fewer, but no fewer than 256 for each rank."),
    honoured("zero_optimization.overlap_comm", kFlag, "", kZero<&ZeroSettings::overlap_comm>,
             "Communicate while the caller computes. Left out, wherever that gains time: on a GPU, "
             "and between hosts."),
    honoured("zero_optimization.stage3_prefetch_bucket_size", kSize, "5e7",
             kZero<&ZeroSettings::prefetch_bucket_size>,
             "At most this many elements are gathered ahead of their use.").needing(kStage3),
    honoured("zero_optimization.stage3_param_persistence_threshold", kSize, "1e5",
             kZero<&ZeroSettings::param_persistence_threshold>,
             "Parameters of up to this many elements stay gathered.").needing(kStage3),
    honoured("zero_optimization.stage3_model_persistence_threshold", kSize, "9223372036854775807",
             kZero<&ZeroSettings::model_persistence_threshold>,
             "At most this many elements stay gathered in that way.").needing(kStage3),
    honoured("zero_optimization.stage3_max_live_parameters", kSize, "1e9",
             kZero<&ZeroSettings::max_live_parameters>,
             "Prefetching stops at this many gathered elements.").needing(kStage3),
    honoured("zero_optimization.zero_hpz_partition_size", kCount, "1",
             kZero<&ZeroSettings::hpz_partition_size>,
             "Above 1, it takes the place of all in zerort.sharding.weights.").needing(kStage3),
    honoured("zero_optimization.offload_optimizer.device", choice("none cpu nvme"), "none",
             kZero<&ZeroSettings::offload_optimizer>,
             "Masters and moments live in the host's memory (cpu) or in files (nvme). Gradient "
             "sums follow them if they do not fit.").needing(kSharded),
    honoured("zero_optimization.offload_optimizer.nvme_path", kText, "",
             kZero<&ZeroSettings::optimizer_path>, kNvmePath).needing(kOptimizerOnDisk).per_rank(),
    honoured("zero_optimization.offload_param.device", choice("none cpu nvme"), "none",
             kZero<&ZeroSettings::offload_param>,
             "The shards of the weights live in the host's memory (cpu) or in files (nvme).")
        .needing(kStage3),
    honoured("zero_optimization.offload_param.nvme_path", kText, "",
             kZero<&ZeroSettings::param_path>, kNvmePath).needing(kWeightsOnDisk).per_rank(),

    honoured("tensor_parallel.autotp_size", integer(0), "0", into<&Settings::tensor_parallel_size>,
             "Ranks in a tensor-parallel group; it must divide the world. 0 and 1 are off."),
    honoured("tensor_parallel.tp_overlap_comm", kFlag, "false",
             into<&Settings::tensor_parallel_overlap>,
             "All-reduce a layer's input gradient while its weight gradient is computed."),

    honoured("tensorboard.enabled", kTruthy, "false", kTensorBoard<&MonitorSettings::enabled>,
             "Rank 0 writes the loss, the norm, the rate and the program's scalars for TensorBoard.")
        .per_rank(),
    honoured("tensorboard.output_path", kText, R"("")", kTensorBoard<&MonitorSettings::output_path>,
             kOutputPath).needing(kTensorBoardOn).per_rank(),
    honoured("tensorboard.job_name", kText, R"("DeepSpeedJobName")",
             kTensorBoard<&MonitorSettings::job_name>, kJobName).needing(kTensorBoardOn).per_rank(),
    honoured("csv_monitor.enabled", kTruthy, "false", kCsv<&MonitorSettings::enabled>,
             "Rank 0 writes the loss, the norm, the rate and the program's scalars to a CSV file each.")
        .per_rank(),
    honoured("csv_monitor.output_path", kText, R"("")", kCsv<&MonitorSettings::output_path>,
             kOutputPath).needing(kCsvOn).per_rank(),
    honoured("csv_monitor.job_name", kText, R"("DeepSpeedJobName")",
             kCsv<&MonitorSettings::job_name>, kJobName).needing(kCsvOn).per_rank(),

    honoured("zerort.device", choice("cpu cuda"), "cpu", into<&Settings::device>,
             "Where to train, for programs that can do both."),
    honoured("zerort.state", choice("full compact"), "full", into<&Settings::state>,
             "Compact keeps each moment in 8 bits, and a BF16 weight's master in 8 more bits. "
             "Full keeps them in FP32."),
    honoured("zerort.sharding.weights", kGroupSize, R"("all")", kZero<&ZeroSettings::weights_ranks>,
             "Each host, or each run of so many ranks, keeps all the weights between its ranks, "
             "and fetches them from the others once a step.").needing(kStage3),
    honoured("zerort.sharding.gradients", kGroupSize, R"("all")", kZero<&ZeroSettings::sums_ranks>,
             "Each host, or each run of so many ranks, sums its own gradients, and adds the "
             "others' once a step.").needing(kSumsSharded),
    honoured("zerort.timeout_seconds", {.kind = Type::Kind::real, .high = 1e9, .excludes_low = true},
             "600", into<&Settings::timeout_seconds>,
             "The longest wait for a peer. The default is the program's, if it has set its World's."),
    honoured("zerort.check_collectives", kFlag, "false", into<&Settings::check_collectives>,
             "For debugging. Ranks on GPUs compare each collective before they start it, and not "
             "only at the end of a step. Ranks on the CPU always do."),
    honoured("zerort.host_memory", {Type::Kind::bytes}, "", into<&Settings::host_memory>,
             "What the ranks of one host may take between them. Left out, what the host or its "
             "cgroup has available when the engine starts."),
    honoured("zerort.profile", kText, R"("")", into<&Settings::profile_path>,
             "Writes PREFIX.html, a memory report, and PREFIX.trace.json, for Perfetto, "
             "after each of the first three steps, which are all that they cover. Empty is off.")
        .per_rank(),
    honoured("zerort.reduction.algorithm", choice("auto ordered hierarchical native"), "auto",
             kReduction<&ReductionSettings::algorithm>,
             "How gradients are summed: in a fixed order (ordered), within each host first "
             "(hierarchical), or by NCCL or MPI (native). Auto is ordered on one host and "
             "hierarchical on several."),
    honoured("zerort.reduction.average", choice("auto after before in_collective tokens"), "auto",
             kReduction<&ReductionSettings::average>,
             "When the sum is divided: once, in the update (after), ahead of the sum (before), by "
             "the collective (in_collective), or by the total of the counts given with the "
             "gradients (tokens). Auto is after, except under native. Before and in_collective "
             "need native."),

    honoured("communication_data_type", kDataType, "",
             kReduction<&ReductionSettings::communication_type>,
             "The wire's type under native reduction, and at stages 0 and 1."),
    honoured("gradient_allreduce_op", choice("mean sum"), "mean",
             kReduction<&ReductionSettings::sum_over_ranks>,
             "With sum, gradients add up over ranks, but are still averaged over accumulation."),
    honoured("prescale_gradients", kTruthy, "false", kReduction<&ReductionSettings::prescale_gradients>,
             "Multiply by 1/N, then sum.").needing(kAverageBefore),
    honoured("gradient_predivide_factor", kPositiveReal, "1",
             kReduction<&ReductionSettings::predivide_factor>,
             "With f: multiply by 1/f, sum, then multiply by f/N.").needing(kAverageBefore),
};
// clang-format on

}  // namespace

std::span<const Row> engine_rows() { return kEngineRows; }

}  // namespace rows

std::span<const Key> all_keys() {
  static const std::vector<Key> keys = [] {
    std::vector<Key> joined;
    for (const auto part : {rows::engine_rows(), rows::optimizer_rows(), rows::foreign_rows()}) {
      joined.insert(joined.end(), part.begin(), part.end());
    }
    return joined;
  }();
  return keys;
}

std::span<const Alias> all_aliases() {
  // clang-format off
  static constexpr Alias kAliases[] = {
      {"bfloat16", "bf16"},
      {"optimizer.params.max_grad_norm", "gradient_clipping"},
      {"zero_optimization.cpu_offload", "zero_optimization.offload_optimizer.device", "none cpu"},
      {"zero_optimization.cpu_offload_param", "zero_optimization.offload_param.device", "none cpu"},
      {"zero_optimization.cpu_offload_params", "zero_optimization.offload_param.device", "none cpu"},
      {"zero_optimization.prefetch_bucket_size", "zero_optimization.stage3_prefetch_bucket_size"},
      {"zero_optimization.param_persistence_threshold",
       "zero_optimization.stage3_param_persistence_threshold"},
      {"zero_optimization.model_persistence_threshold",
       "zero_optimization.stage3_model_persistence_threshold"},
      {"zero_optimization.max_live_parameters", "zero_optimization.stage3_max_live_parameters"},
      {"zero_optimization.max_reuse_distance", "zero_optimization.stage3_max_reuse_distance"},
      {"zero_optimization.gather_16bit_weights_on_model_save",
       "zero_optimization.stage3_gather_16bit_weights_on_model_save"},
      {"zero_optimization.gather_fp16_weights_on_model_save",
       "zero_optimization.stage3_gather_16bit_weights_on_model_save"},
      {"zero_optimization.stage3_gather_fp16_weights_on_model_save",
       "zero_optimization.stage3_gather_16bit_weights_on_model_save"},
      {"zero_optimization.module_granularity_threshold",
       "zero_optimization.stage3_module_granularity_threshold"},
      {"zero_optimization.use_all_reduce_for_fetch_params",
       "zero_optimization.stage3_use_all_reduce_for_fetch_params"},
      {"zero_optimization.allgather_sequential", "zero_optimization.stage3_allgather_sequential"},
  };
  // clang-format on
  return kAliases;
}

}  // namespace zerort::cfg
