// The keys of optimizers and schedules.
#include "base/config/key_rows.hpp"

namespace zerort::cfg::rows {
namespace {

template <auto Member>
constexpr Key::Store kRule = into<&Settings::optimizer, Member>;
template <auto Member>
constexpr Key::Store kSchedule = into<&Settings::schedule, Member>;
template <auto Member>
constexpr Key::Store kCycle = into<&Settings::schedule, &ScheduleSettings::one_cycle, Member>;
template <auto Member>
constexpr Key::Store kRange = into<&Settings::schedule, &ScheduleSettings::range_test, Member>;

void store_betas(Settings& settings, const Value& value) {
  settings.optimizer.beta1 = value.real;
  settings.optimizer.beta2 = value.second_real;
}

void store_schedule_type(Settings& settings, const Value& value) {
  // The constant schedule comes first, and has no name.
  settings.schedule.type = static_cast<ScheduleType>(value.integer + 1);
}

constexpr Condition rule_is(std::string_view types) { return {"optimizer.type", types}; }
constexpr Condition schedule_is(std::string_view types) { return {"scheduler.type", types}; }

constexpr Row lr_row(std::string_view types, std::string_view fallback) {
  return honoured("optimizer.params.lr", kReal, fallback, kRule<&OptimizerSettings::lr>,
                  "The learning rate.")
      .only_if(rule_is(types));
}
constexpr Row betas_row(std::string_view types, std::string_view fallback) {
  constexpr Type kBetas{.kind = Type::Kind::betas, .high = 1, .excludes_high = true};
  return honoured("optimizer.params.betas", kBetas, fallback, store_betas,
                  "The decay rates of the moments.")
      .only_if(rule_is(types));
}
constexpr Row eps_row(std::string_view types, std::string_view fallback) {
  return honoured("optimizer.params.eps", kReal, fallback, kRule<&OptimizerSettings::eps>,
                  "Added to the denominator.")
      .only_if(rule_is(types));
}
constexpr Row momentum_row(std::string_view types, std::string_view fallback) {
  return honoured("optimizer.params.momentum", kReal, fallback, kRule<&OptimizerSettings::momentum>,
                  "The decay rate of the momentum.")
      .only_if(rule_is(types));
}
constexpr Row peak_row(std::string_view types, std::string_view fallback) {
  return honoured("scheduler.params.warmup_max_lr", kReal, fallback,
                  kSchedule<&ScheduleSettings::warmup_max_lr>, "The rate that warm-up ends at.")
      .only_if(schedule_is(types));
}

constexpr Condition kWarmups = schedule_is("WarmupLR WarmupDecayLR WarmupCosineLR");
constexpr Condition kCosine = schedule_is("WarmupCosineLR");
constexpr Condition kOneCycle = schedule_is("OneCycle");
constexpr Condition kRangeTest = schedule_is("LRRangeTest");
constexpr std::string_view kKernelChoice = "it picks among PyTorch's kernels for the same rule";
constexpr std::string_view kOneBit = "it belongs to the 1-bit optimizers";
constexpr std::string_view kOtherRule = "it changes the update rule, and is not implemented";

// clang-format off
constexpr Row kOptimizerRows[] = {
    honoured("optimizer.type", choice("Adam AdamW SGD Adagrad Lion Lamb Muon"), "AdamW",
             kRule<&OptimizerSettings::type>, "The update rule.")
        .refusing("OneBitAdam OneBitLamb ZeroOneAdam",
                  "the 1-bit optimizers are not implemented; Adam and Lamb are"),
    lr_row("Adam AdamW SGD Lion Lamb", "1e-3"),
    lr_row("Adagrad", "1e-2"),
    lr_row("Muon", "0.02"),
    betas_row("Adam AdamW Lion Lamb", "[0.9, 0.999]"),
    betas_row("Muon", "[0.9, 0.95]"),
    eps_row("Adam AdamW Lamb", "1e-8"),
    eps_row("Adagrad Muon", "1e-10"),
    honoured("optimizer.params.weight_decay", kReal, "0", kRule<&OptimizerSettings::weight_decay>,
             "The weight decay."),
    honoured("optimizer.params.bias_correction", kTruthy, "true",
             kRule<&OptimizerSettings::bias_correction>,
             "Correct the moments for their start at zero.").only_if(rule_is("Adam AdamW Lamb")),
    honoured("optimizer.params.adam_w_mode", kTruthy, "true", kRule<&OptimizerSettings::adam_w_mode>,
             "Decay the weights as AdamW does. False adds the decay to the gradient.")
        .only_if(rule_is("Adam")),
    refused("optimizer.params.adam_w_mode", kTruthy, "true", kOtherRule).only_if(rule_is("Muon")),
    momentum_row("SGD", "0"),
    momentum_row("Muon", "0.95"),
    honoured("optimizer.params.dampening", kReal, "0", kRule<&OptimizerSettings::dampening>,
             "The share of the gradient kept out of the momentum.").only_if(rule_is("SGD")),
    honoured("optimizer.params.nesterov", kTruthy, "false", kRule<&OptimizerSettings::nesterov>,
             "Use Nesterov's momentum.").only_if(rule_is("SGD")),
    honoured("optimizer.params.maximize", kTruthy, "false", kRule<&OptimizerSettings::maximize>,
             "Step up the gradient, and not down.").only_if(rule_is("Adam AdamW SGD Adagrad")),
    honoured("optimizer.params.max_coeff", kReal, "10", kRule<&OptimizerSettings::max_coeff>,
             "The largest trust ratio.").only_if(rule_is("Lamb")),
    honoured("optimizer.params.min_coeff", kReal, "0.01", kRule<&OptimizerSettings::min_coeff>,
             "The smallest trust ratio.").only_if(rule_is("Lamb")),
    honoured("optimizer.params.muon_lr", kReal, "", kRule<&OptimizerSettings::muon_lr>,
             "The rate of the matrices.").only_if(rule_is("Muon")).following("optimizer.params.lr"),
    honoured("optimizer.params.adam_lr", kReal, "3e-4", kRule<&OptimizerSettings::adam_lr>,
             "The rate of the parameters left to AdamW; lr sets it too.").only_if(rule_is("Muon")),

    refused("optimizer.params.amsgrad", kTruthy, "false", kOtherRule),
    refused("optimizer.params.maximize", kTruthy, "false", kOtherRule)
        .only_if(rule_is("Lion Lamb Muon")),
    refused("optimizer.params.eps_inside_sqrt", kTruthy, "false", kOtherRule),
    refused("optimizer.params.lr_decay", kReal, "0", kOtherRule),
    refused("optimizer.params.initial_accumulator_value", kReal, "0", kOtherRule),
    refused("optimizer.params.decoupled_weight_decay", kTruthy, "",
            "use adam_w_mode to choose how Adam decays"),
    refused("optimizer.params.per_head_muon", kTruthy, "false", kOtherRule),
    no_effect("optimizer.params.ns_method", "both methods compute the same iteration, to rounding"),
    no_effect("optimizer.params.torch_adam", kTruthy, "false", kKernelChoice),
    no_effect("optimizer.params.fused", kKernelChoice),
    no_effect("optimizer.params.foreach", kKernelChoice),
    no_effect("optimizer.params.capturable", kKernelChoice),
    no_effect("optimizer.params.differentiable", kKernelChoice),
    no_effect("optimizer.params.set_grad_none", kKernelChoice),
    no_effect("optimizer.legacy_fusion", kKernelChoice),
    no_effect("optimizer.params.fp32_optimizer_states", kTruthy, "true", "only zerort.state sets the precision of the optimizer's state"),
    no_effect("optimizer.params.freeze_step", kOneBit),
    no_effect("optimizer.params.cuda_aware", kOneBit),
    no_effect("optimizer.params.comm_backend_name", kOneBit),
    no_effect("optimizer.params.coeff_beta", kOneBit),
    no_effect("optimizer.params.factor_max", kOneBit),
    no_effect("optimizer.params.factor_min", kOneBit),
    no_effect("optimizer.params.factor_threshold", kOneBit),
    no_effect("optimizer.params.var_freeze_step", kOneBit),
    no_effect("optimizer.params.var_update_scaler", kOneBit),
    no_effect("optimizer.params.local_step_scaler", kOneBit),
    no_effect("optimizer.params.local_step_clipper", kOneBit),

    honoured("scheduler.type", choice("WarmupLR WarmupDecayLR WarmupCosineLR OneCycle LRRangeTest"),
             "", store_schedule_type, "The learning-rate schedule; a constant rate if left out."),
    honoured("scheduler.params.warmup_num_steps", kSize, "1000",
             kSchedule<&ScheduleSettings::warmup_num_steps>,
             "Steps of warm-up; fewer than 2 count as 2.").only_if(kWarmups),
    honoured("scheduler.params.warmup_type", choice("log linear"), "log",
             kSchedule<&ScheduleSettings::warmup_type>, "The shape of the warm-up.")
        .only_if(kWarmups),
    honoured("scheduler.params.warmup_min_lr", kReal, "0", kSchedule<&ScheduleSettings::warmup_min_lr>,
             "The rate that warm-up starts at.").only_if(schedule_is("WarmupLR WarmupDecayLR")),
    peak_row("WarmupLR", "").following("optimizer.params.lr"),
    peak_row("WarmupDecayLR", "1e-3"),
    honoured("scheduler.params.total_num_steps", kSize, "",
             kSchedule<&ScheduleSettings::total_num_steps>, "The step at which the decay ends.")
        .only_if(schedule_is("WarmupDecayLR WarmupCosineLR")).without_default(),
    honoured("scheduler.params.warmup_min_ratio", kReal, "0",
             kSchedule<&ScheduleSettings::warmup_min_ratio>,
             "The share of the optimizer's rate that warm-up starts at.").only_if(kCosine),
    honoured("scheduler.params.cos_min_ratio", kReal, "1e-4",
             kSchedule<&ScheduleSettings::cos_min_ratio>,
             "The share of the optimizer's rate that the decay ends at.").only_if(kCosine),

    honoured("scheduler.params.cycle_min_lr", kReal, "", kCycle<&OneCycleSettings::min_lr>,
             "The rate at both ends of the cycle.").only_if(kOneCycle).without_default(),
    honoured("scheduler.params.cycle_max_lr", kReal, "", kCycle<&OneCycleSettings::max_lr>,
             "The rate at the peak.").only_if(kOneCycle).without_default(),
    honoured("scheduler.params.cycle_first_step_size", kPositiveCount, "2000",
             kCycle<&OneCycleSettings::first_step_size>, "Steps up to the peak.").only_if(kOneCycle),
    honoured("scheduler.params.cycle_second_step_size", kCount, "",
             kCycle<&OneCycleSettings::second_step_size>, "Steps down from the peak.")
        .only_if(kOneCycle).following("scheduler.params.cycle_first_step_size"),
    honoured("scheduler.params.cycle_first_stair_count", kCount, "0",
             kCycle<&OneCycleSettings::first_stair_count>,
             "Rise in this many stairs; 0 is a straight line.").only_if(kOneCycle),
    honoured("scheduler.params.cycle_second_stair_count", kCount, "",
             kCycle<&OneCycleSettings::second_stair_count>, "Fall in this many stairs.")
        .only_if(kOneCycle).following("scheduler.params.cycle_first_stair_count"),
    honoured("scheduler.params.decay_step_size", kCount, "0",
             kCycle<&OneCycleSettings::decay_step_size>,
             "Steps in an interval of decay after the cycle; 0 is no decay.").only_if(kOneCycle),
    honoured("scheduler.params.decay_lr_rate", kReal, "0", kCycle<&OneCycleSettings::decay_lr_rate>,
             "After the cycle the rate is divided by 1 + this x intervals.").only_if(kOneCycle),
    honoured("scheduler.params.cycle_momentum", kTruthy, "true",
             kCycle<&OneCycleSettings::cycle_momentum>,
             "Cycle the first beta against the rate, and set the second to 0.99, under Adam, AdamW, "
             "Lion and Lamb.").only_if(kOneCycle),
    honoured("scheduler.params.cycle_min_mom", kBelowOne, "0.8",
             kCycle<&OneCycleSettings::min_momentum>, "The first beta at the peak.")
        .only_if(kOneCycle),
    honoured("scheduler.params.cycle_max_mom", kBelowOne, "0.9",
             kCycle<&OneCycleSettings::max_momentum>, "The first beta at both ends of the cycle.")
        .only_if(kOneCycle),
    honoured("scheduler.params.decay_mom_rate", kReal, "0",
             kCycle<&OneCycleSettings::decay_momentum_rate>,
             "After the cycle the first beta is multiplied by 1 + this x intervals.")
        .only_if(kOneCycle),

    honoured("scheduler.params.lr_range_test_min_lr", kReal, "1e-3",
             kRange<&RangeTestSettings::min_lr>, "The first rate.").only_if(kRangeTest),
    honoured("scheduler.params.lr_range_test_step_size", kPositiveCount, "2000",
             kRange<&RangeTestSettings::step_size>, "Steps in an interval.").only_if(kRangeTest),
    honoured("scheduler.params.lr_range_test_step_rate", kReal, "1",
             kRange<&RangeTestSettings::step_rate>,
             "The rate is multiplied by 1 + this x intervals.").only_if(kRangeTest),
    honoured("scheduler.params.lr_range_test_staircase", kTruthy, "false",
             kRange<&RangeTestSettings::staircase>, "Count whole intervals only.")
        .only_if(kRangeTest),

    refused("scheduler.params.last_batch_iteration", integer(-1), "-1",
            "a schedule resumes from a checkpoint, not from the config"),
};
// clang-format on

}  // namespace

std::span<const Row> optimizer_rows() { return kOptimizerRows; }

}  // namespace zerort::cfg::rows
