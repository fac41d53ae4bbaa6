// DeepSpeed's keys that have no counterpart here. One is refused where ignoring it would misread
// the batch or break a memory plan, gets a warning where the program could do its work, and is
// otherwise noted.
#include "base/config/key_rows.hpp"

namespace zerort::cfg::rows {
namespace {

constexpr std::string_view kQuantized =
    "weights and gradients stay lossless, and zerort.sharding saves traffic in another way";
constexpr std::string_view kKeptInFp32 =
    "gradient sums are always FP32, and only zerort.state makes other state smaller";
constexpr std::string_view kAlwaysChecked =
    "every step checks its gradients and reports their norm";
constexpr std::string_view kTuning = "it tunes DeepSpeed's own buffers and collectives";
constexpr std::string_view kNvmeTuning = "offload to disk sizes its own buffers and queues";
constexpr std::string_view kPython = "it concerns Python and PyTorch";
constexpr std::string_view kModel = "it belongs to the caller's model";
constexpr std::string_view kPrecision =
    "bf16.enabled, fp16.enabled and each parameter's own type choose the precision";
constexpr std::string_view kProgram = "the program's model or data loader must do this itself";
constexpr std::string_view kLoader = "it belongs to the caller's data loader";
constexpr std::string_view kMonitor = "it belongs to DeepSpeed's logs and monitors";
constexpr std::string_view kCheckpoints = "it concerns DeepSpeed's checkpoint files";
constexpr std::string_view kInference = "it belongs to DeepSpeed's inference engine";
constexpr std::string_view kLauncher = "it belongs to DeepSpeed's launcher";

// clang-format off
constexpr Row kForeignRows[] = {
    refused("zero_optimization.zenflow", kAnything, "", "ZenFlow is not implemented"),
    refused("quantize_training.enabled", kFlag, "false", "quantized training is not implemented"),
    refused("elasticity.enabled", kFlag, "false",
            "it would choose the batch sizes; state train_batch_size, which holds on any number "
            "of ranks"),
    refused("sequence_parallel_size", kPositiveCount, "1",
            "sequence parallelism is not implemented, and the batch sizes would be misread"),
    no_effect("quantize_training.*", "quantized training is off"),
    no_effect("elasticity.*", "elasticity is off"),
    no_effect("zero_optimization.zeropp_loco_param", "quantized gradients are off"),

    warned("zero_optimization.zero_quantized_weights", kFlag, "false", kQuantized),
    warned("zero_optimization.zero_quantized_nontrainable_weights", kFlag, "false", kQuantized),
    warned("zero_optimization.zero_quantized_gradients", kFlag, "false", kQuantized),
    warned("amp.enabled", kTruthy, "false", kPrecision),
    warned("torch_autocast.enabled", kTruthy, "false", kPrecision),
    warned("data_types.param_dtype", kAnything, "", kPrecision),
    warned("data_types.keep_in_fp32_modules", kAnything, "", kPrecision),
    warned("compression_training.*", kAnything, "", kProgram),
    warned("sparse_attention.*", kAnything, "", kProgram),
    warned("progressive_layer_drop.enabled", kTruthy, "false", kProgram),
    warned("eigenvalue.enabled", kTruthy, "false", kProgram),
    warned("expert_parallel.enabled", kTruthy, "false", kProgram),
    warned("curriculum_learning.enabled", kTruthy, "false", kProgram),
    warned("data_efficiency.enabled", kTruthy, "false", kProgram),
    warned("pipeline.stages", kAnything, "", "pipeline parallelism is not implemented"),

    no_effect("data_types.grad_accum_dtype", choice("fp32 bf16 fp16"), "fp32", kKeptInFp32),
    no_effect("fp16.fp16_master_weights_and_grads", kFlag, "false", kKeptInFp32),
    no_effect("fp32_allreduce", kTruthy, "false", kKeptInFp32),
    no_effect("bf16.check_grad_overflow", kAlwaysChecked),
    no_effect("bf16.check_overflow", kAlwaysChecked),
    no_effect("zero_optimization.compute_grad_norm", kAlwaysChecked),

    no_effect("zero_optimization.allgather_partitions", kFlag, "true", kTuning),
    no_effect("zero_optimization.reduce_scatter", kFlag, "true", kTuning),
    no_effect("zero_optimization.contiguous_gradients", kFlag, "true", kTuning),
    no_effect("zero_optimization.round_robin_gradients", kFlag, "false", kTuning),
    no_effect("zero_optimization.allgather_bucket_size", kSize, "5e8", kTuning),
    no_effect("zero_optimization.sub_group_size", kSize, "1e9", kTuning),
    no_effect("zero_optimization.stage3_max_reuse_distance", kSize, "1e9", kTuning),
    no_effect("zero_optimization.offload_optimizer.pin_memory", kFlag, "true", kTuning),
    no_effect("zero_optimization.offload_param.pin_memory", kFlag, "true", kTuning),
    no_effect("zero_optimization.offload_optimizer.ratio", kTuning),
    no_effect("zero_optimization.offload_optimizer.fast_init", kTuning),
    no_effect("zero_optimization.offload_optimizer.super_offload", kTuning),
    no_effect("zero_optimization.offload_optimizer.cpuadam_cores_perc", kTuning),
    no_effect("zero_optimization.cpu_offload_use_pin_memory", kTuning),
    no_effect("zero_optimization.use_multi_rank_bucket_allreduce", kTuning),
    no_effect("zero_optimization.retain_gpu_grad_partition_until_step", kTuning),
    no_effect("zero_optimization.stage3_module_granularity_threshold", kTuning),
    no_effect("zero_optimization.stage3_use_all_reduce_for_fetch_params", kTuning),
    no_effect("zero_optimization.stage3_allgather_sequential", kTuning),
    no_effect("zero_optimization.mics_shard_size", kTuning),
    no_effect("zero_optimization.mics_hierarchical_params_gather", kTuning),
    no_effect("zero_optimization.parameter_alignment", kTuning),
    no_effect("zero_optimization.legacy_stage1", kTuning),
    no_effect("zero_optimization.save_muon_momentum_buffer_in_memory", kTuning),
    no_effect("zero_optimization.reflow.*", kTuning),
    no_effect("allgather_size", kTuning),
    no_effect("disable_allgather", kTuning),
    no_effect("sparse_gradients", kTuning),
    no_effect("graph_harvesting", kTuning),

    no_effect("zero_optimization.offload_optimizer.buffer_count", kNvmeTuning),
    no_effect("zero_optimization.offload_optimizer.pipeline", kNvmeTuning),
    no_effect("zero_optimization.offload_optimizer.pipeline_read", kNvmeTuning),
    no_effect("zero_optimization.offload_optimizer.pipeline_write", kNvmeTuning),
    no_effect("zero_optimization.offload_param.buffer_count", kNvmeTuning),
    no_effect("zero_optimization.offload_param.buffer_size", kNvmeTuning),
    no_effect("zero_optimization.offload_param.max_in_cpu", kNvmeTuning),
    no_effect("aio.*", kNvmeTuning),

    no_effect("zero_optimization.ignore_unused_parameters", kPython),
    no_effect("zero_optimization.find_unused_parameters", kPython),
    no_effect("zero_optimization.memory_efficient_linear", kPython),
    no_effect("zero_optimization.override_module_apply", kPython),
    no_effect("zero_optimization.enable_sanity_checks", kPython),
    no_effect("zero_optimization.leaf_module.*", kPython),
    no_effect("zero_allow_untested_optimizer", kTruthy, "false", kPython),
    no_effect("zero_force_ds_cpu_optimizer", kTruthy, "true", kPython),
    no_effect("disable_python_gc", kPython),
    no_effect("managed_gradient_accumulation", kPython),
    no_effect("compile.*", kPython),

    no_effect("fp16.auto_cast", kFlag, "false", kModel),
    no_effect("torch_autocast.*", kModel),
    no_effect("amp.*", kModel),
    no_effect("activation_checkpointing.*", "the model recomputes by itself, as with zerort::recompute"),
    no_effect("progressive_layer_drop.*", kModel),
    no_effect("eigenvalue.*", kModel),
    no_effect("pipeline.*", kModel),
    no_effect("expert_parallel.*", kModel),
    no_effect("use_data_before_expert_parallelism", kModel),
    no_effect("seq_parallel_communication_data_type", kModel),
    no_effect("data_parallel_size", kModel),
    no_effect("vocabulary_size", kModel),
    no_effect("tensor_parallel.dtype", kModel),
    no_effect("tensor_parallel.tp.*", kModel),
    no_effect("tensor_parallel.injection_policy_tuple", kModel),
    no_effect("tensor_parallel.partition_config", kModel),
    no_effect("tensor_parallel.preset_model", kModel),
    no_effect("tensor_parallel.keep_module_on_host", kModel),
    no_effect("tensor_parallel.replace_with_kernel_inject", kModel),
    no_effect("tensor_parallel.vocab_parallel_lm_head", kModel),
    no_effect("tensor_parallel.vocab_parallel_ce_backend", kModel),
    no_effect("tensor_parallel.vocab_parallel_embedding", kModel),
    no_effect("curriculum_learning.*", kLoader),
    no_effect("data_efficiency.*", kLoader),
    no_effect("dataloader_drop_last", kLoader),

    no_effect("wandb.*", kMonitor),
    no_effect("comet.*", kMonitor),
    no_effect("monitor_config.*", kMonitor),
    no_effect("comms_logger.*", kMonitor),
    no_effect("comms_config.*", kMonitor),
    no_effect("flops_profiler.*", kMonitor),
    no_effect("timers.*", kMonitor),
    no_effect("memory_breakdown", kMonitor),
    no_effect("dump_state", kMonitor),
    no_effect("log_level", kMonitor),
    no_effect("zero_optimization.log_trace_cache_warnings", kMonitor),

    no_effect("zero_optimization.stage3_gather_16bit_weights_on_model_save", kFlag, "false",
              kCheckpoints),
    no_effect("zero_optimization.load_from_fp32_weights", kCheckpoints),
    no_effect("zero_optimization.elastic_checkpoint", kCheckpoints),
    no_effect("zero_optimization.pipeline_loading_checkpoint", kCheckpoints),
    no_effect("checkpoint.*", kCheckpoints),
    no_effect("nebula.*", kCheckpoints),
    no_effect("datastates.*", kCheckpoints),
    no_effect("hybrid_engine.*", kInference),
    no_effect("weight_quantization.*", kInference),
    no_effect("autotuning.*", kLauncher),
    no_effect("$schema", "it is for editors"),
    no_effect("_comment", "it is a comment"),
};
// clang-format on

}  // namespace

std::span<const Row> foreign_rows() { return kForeignRows; }

}  // namespace zerort::cfg::rows
