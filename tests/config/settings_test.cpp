#include <utility>

#include "base/config/keys.hpp"
#include "tests/config/reading.hpp"

namespace zerort::test {

TEST_CASE("an empty config has DeepSpeed's defaults, and AdamW with a note") {
  const Settings settings = settings_of(Config());
  CHECK(settings.dtype == DType::f32);
  CHECK(settings.zero.stage == 0);
  CHECK(settings.gradient_clipping == 1);
  CHECK(settings.tensor_parallel_size == 1);
  CHECK(settings.optimizer.type == OptimizerType::adamw);
  CHECK(settings.optimizer.weight_decay == 0);
  CHECK_HAS(joined(settings.notes), "using AdamW");
}

TEST_CASE("each optimizer has its own defaults") {
  const auto rule = [](const std::string& type, const std::string& params = "") {
    return read("optimizer: {type: '" + type + "', params: {" + params + "}}").optimizer;
  };
  CHECK(rule("adagrad").type == OptimizerType::adagrad);
  CHECK(rule("adagrad").lr == 1e-2);
  CHECK(rule("adagrad").eps == 1e-10);
  CHECK(rule("Lion").beta2 == 0.999);
  CHECK(rule("SGD").momentum == 0);
  CHECK(rule("Muon").momentum == 0.95);
  CHECK(rule("Muon").beta2 == 0.95);
  CHECK(rule("Muon").muon_lr == 0.02);
  CHECK(rule("Muon").adam_lr == 3e-4);
  CHECK(rule("Muon", "lr: 0.5").adam_lr == 0.5);
  CHECK(rule("Muon", "lr: 0.5, muon_lr: 0.1").muon_lr == 0.1);
  CHECK_FALSE(rule("Adam", "adam_w_mode: false").adam_w_mode);
  CHECK(rule("AdamW", "adam_w_mode: false").adam_w_mode);
  CHECK(rule("AdamW", "torch_adam: true").weight_decay == 0.01);
}

TEST_CASE("set beats the file, which beats what the program supplies") {
  Config config = Config::parse("gradient_clipping: auto\nzero_optimization: {stage: 2}");
  CHECK_HAS(joined(settings_of(config).notes), "\"auto\" became gradient_clipping = 1.0");

  const Config before = config;
  config.supply("gradient_clipping", "0.5").supply("zero_optimization.stage", "1");
  config.supply("scheduler.params.total_num_steps", "10").supply("bf16.enabled", "true");
  CHECK(settings_of(config).gradient_clipping == 0.5);
  CHECK(settings_of(config).warnings.empty());
  CHECK(config.stage() == 2);
  CHECK(config.dtype() == DType::bf16);
  CHECK(config.set("zero_optimization.stage", "3").stage() == 3);
  CHECK(config.set("zero_optimization", "null").stage() == 1);
  CHECK(config.set("fp16.enabled", "true").dtype() == DType::f16);
  CHECK_HAS(error_of([&] { config.set("zerort.device", "tpu"); }), "it must be cpu or cuda");
  CHECK(before.dtype() == DType::f32);
}

TEST_CASE("a supplied optimizer serves a file with none, and otherwise fills only auto") {
  const auto with_program = [](std::string_view file) {
    return settings_of(Config::parse(file).supply(
                           "optimizer", "{type: 'SGD', params: {lr: 0.5, weight_decay: 0.1}}"))
        .optimizer;
  };
  CHECK(with_program("{}").type == OptimizerType::sgd);
  CHECK(with_program("{}").weight_decay == 0.1);
  const OptimizerSettings own = with_program("optimizer: {type: 'Adam', params: {lr: 'auto'}}");
  CHECK(own.type == OptimizerType::adam);
  CHECK(own.lr == 0.5);
  CHECK(own.weight_decay == 0);
}

TEST_CASE("setting one key of a supplied block keeps the rest of it") {
  const auto after_set = [](std::string_view file, std::string_view key, std::string_view value) {
    Config config = Config::parse(file).set(key, value);
    config.supply("optimizer", "{type: 'SGD', params: {lr: 0.5, weight_decay: 0.1}}");
    const OptimizerSettings rule = settings_of(config).optimizer;
    return std::tuple(rule.type, rule.lr, rule.weight_decay);
  };
  using enum OptimizerType;
  CHECK(after_set("{}", "optimizer.params.lr", "2") == std::tuple(sgd, 2.0, 0.1));
  CHECK(after_set("{}", "optimizer.params", "{lr: 2}") == std::tuple(sgd, 2.0, 0.0));
  CHECK(after_set("{}", "optimizer.type", "Adam") == std::tuple(adam, 1e-3, 0.0));
  CHECK(after_set("{}", "optimizer", "{params: {lr: 2}}") == std::tuple(adamw, 2.0, 0.0));
  CHECK(after_set("optimizer: {params: {lr: 1}}", "optimizer.params.lr", "2") ==
        std::tuple(adamw, 2.0, 0.0));
}

TEST_CASE("an error that only the number of ranks reveals has its file and line") {
  const auto on_three_ranks = [](std::string_view text) {
    return error_of<InputError>([&] { resolve_batch(read(text), 3); });
  };
  CHECK_HAS(on_three_ranks("train_micro_batch_size_per_gpu: 4\ntrain_batch_size: 30"),
            "ds.json:2: train_batch_size is 30");
  CHECK_HAS(on_three_ranks("train_batch_size: 7\ngradient_accumulation_steps: 2"),
            "ds.json:1: train_batch_size is 7");
  CHECK_HAS(on_three_ranks("\ntensor_parallel: {autotp_size: 2}"),
            "ds.json:2: tensor_parallel.autotp_size is 2");
  const Settings all_three = read(
      "train_batch_size: 9\ntrain_micro_batch_size_per_gpu: 2\ngradient_accumulation_steps: 2");
  CHECK_HAS(error_of([&] { resolve_batch(all_three, 3); }), "ds.json:1: train_batch_size is 9");
  CHECK_HAS(error_of([&] { implied_world_size(all_three); }), "ds.json:1: train_batch_size is 9");
}

TEST_CASE("maximize is refused for the rules that do not have it") {
  CHECK_HAS(refusal("optimizer: {type: 'Lion', params: {maximize: true}}"), "which is refused");
}

TEST_CASE("a value with no default is an error only when an engine starts") {
  Config config =
      Config::parse("scheduler: {type: 'WarmupCosineLR', params: {total_num_steps: 'auto'}}");
  CHECK(config.stage() == 0);
  CHECK_HAS(error_of([&] { settings_of(config); }), "total_num_steps has no default");
  config.supply("scheduler.params.total_num_steps", "5000");
  CHECK(settings_of(config).schedule.total_num_steps == 5000);
}

TEST_CASE("a program reads back a key's value, or its default") {
  const Config config = Config::parse("train_batch_size: 3.2e1");
  CHECK(config.get("train_batch_size") == "32");
  CHECK(config.get("optimizer.type") == "AdamW");
  CHECK_FALSE(config.get("gradient_accumulation_steps"));
  CHECK_HAS(error_of<InputError>([&] { config.get("stage"); }), "not the full, current name");
}

TEST_CASE("old names of keys are honoured") {
  CHECK(read("zero_optimization: true").zero.stage == 1);
  CHECK(read("zero_optimization: 1").zero.stage == 1);
  CHECK(read("zero_optimization: {stage: 2, cpu_offload: true}").zero.offload_optimizer ==
        Medium::host);
  CHECK(read("zero_optimization: {stage: 3, cpu_offload_param: true}").zero.offload_param ==
        Medium::host);
  CHECK(read("zero_optimization: {stage: 2, cpu_offload_param: true}").zero.offload_param ==
        Medium::device);
  CHECK(read("optimizer: {params: {max_grad_norm: 3}}").gradient_clipping == 3);
  const Settings both = read("optimizer: {params: {max_grad_norm: 3}}, gradient_clipping: 2");
  CHECK(both.gradient_clipping == 2);
  CHECK_HAS(joined(both.warnings), "max_grad_norm is 3, but gradient_clipping is 2");
}

TEST_CASE("with no offload to disk, nvme_path may be any scalar") {
  const std::string block = GENERATE("offload_optimizer", "offload_param");
  const std::string device = GENERATE("none", "cpu");
  const std::string path = GENERATE("null", "false", "0", "''", "'auto'");
  const Settings settings = read("zero_optimization: {stage: 3, " + block + ": {device: '" +
                                 device + "', nvme_path: " + path + "}}");
  CHECK_FALSE(settings.zero.uses_disk());
  CHECK(settings.warnings.empty());
}

TEST_CASE("quantized collectives run lossless, with a warning") {
  const std::string key = std::string("zero_optimization.zero_quantized_") +
                          GENERATE("weights", "nontrainable_weights", "gradients");
  const std::string warnings = joined(settings_of(Config().set(key, "true")).warnings);
  CHECK_HAS(warnings, key);
  CHECK_HAS(warnings, "lossless");
}

TEST_CASE("a group's size is all, host or a number of ranks") {
  const auto ranks = [](const char* value) {
    return settings_of(
               Config().set("zero_optimization.stage", "3").set("zerort.sharding.weights", value))
        .zero.weights_ranks;
  };
  CHECK(ranks("all") == kAllRanks);
  CHECK(ranks("Host") == kRanksOfHost);
  CHECK(ranks("8") == 8);
  for (const char* value : {"0", "-1", "node", "1.5"}) {
    CHECK_HAS(error_of<InputError>([&] { ranks(value); }), "all, host, or a whole number");
  }
}

TEST_CASE("a feature that would change the training is refused by name") {
  using Case = std::pair<std::string, std::string>;
  const auto [key, value] = GENERATE(
      Case{"optimizer.type", "OnebitAdam"}, Case{"optimizer.params.amsgrad", "true"},
      Case{"optimizer.params.eps_inside_sqrt", "true"}, Case{"optimizer.params.lr_decay", "0.1"},
      Case{"zero_optimization.zenflow", "{}"}, Case{"scheduler.params.last_batch_iteration", "5"});
  Config config = Config().set(key, value);
  const std::string error = error_of<InputError>([&] { settings_of(config); });
  CHECK_HAS(error, key);
  CHECK_HAS(error, "refused");
  CHECK(config.set(key, "null").stage() == 0);
}

TEST_CASE("a key with no effect is noted, and left out of what ranks compare") {
  const Settings settings = read(R"(
      activation_checkpointing: {partition_activations: true}
      zero_optimization: {round_robin_gradients: true, stage3_max_live_parameters: 5}
      data_types: {grad_accum_dtype: 'bf16'}
      optimizer: {params: {momentum: 0.9, amsgrad: false}})");
  const std::string notes = joined(settings.notes);
  CHECK_HAS(notes, "activation_checkpointing.*: no effect here");
  CHECK_HAS(notes, "round_robin_gradients: no effect here");
  CHECK_HAS(notes, "only where zero_optimization.stage is 3");
  CHECK_HAS(notes, "always FP32");
  CHECK_HAS(notes, "momentum: no effect here; AdamW does not take it");
  CHECK(settings.warnings.empty());
  CHECK(settings.description == read("{}").description);
  CHECK(settings.description != read("gradient_clipping: 2").description);
}

TEST_CASE("a key that would change the training elsewhere is refused, or gets a warning") {
  const auto warnings = [](std::string_view text) { return joined(read(text).warnings); };
  CHECK_HAS(refusal("sequence_parallel_size: 2"),
            "ds.json:1: sequence_parallel_size is 2, which is refused");
  CHECK_HAS(warnings("amp: {enabled: true, opt_level: 'O1'}"), "amp.enabled is ignored, though");
  CHECK_HAS(warnings("amp: true"), "amp.enabled is ignored, though");
  CHECK_HAS(warnings("compression_training: {weight_quantization: {}}"),
            "compression_training.* is ignored");
  CHECK(warnings("amp: {enabled: false, opt_level: 'O1'}, sequence_parallel_size: 1").empty());
}

TEST_CASE("where DeepSpeed takes any word as true, so does zerort, with a warning") {
  const Settings settings =
      read(R"({"optimizer": {"type": "adam", "params": {"torch_adam": "torch_impl"}}})");
  CHECK(settings.optimizer.weight_decay == 0.01);  // PyTorch's default.
  CHECK_HAS(joined(settings.warnings), R"(torch_adam is "torch_impl"; it counts as true)");
  CHECK_FALSE(read(R"({"wall_clock_breakdown": ""})").wall_clock_breakdown);
  CHECK_HAS(refusal(R"({"bf16": {"enabled": "torch_impl"}})"), "it must be true or false");
}

TEST_CASE("zerort.host_memory is a size with its unit") {
  CHECK(read(R"({"zerort": {"host_memory": "6GiB"}})").host_memory == 6442450944);
  CHECK(read(R"({"zerort": {"host_memory": "1.5 gb"}})").host_memory == 1500000000);
  CHECK_HAS(refusal(R"({"zerort": {"host_memory": 6}})"), "it must be a size with its unit");
}

TEST_CASE("an unknown key gets a warning with the nearest known one") {
  const auto warnings = [](std::string_view text) { return joined(read(text).warnings); };
  CHECK_HAS(warnings("\ngradient_cliping: 2"),
            "ds.json:2: unknown key gradient_cliping is ignored; the nearest known key is "
            "gradient_clipping");
  CHECK_HAS(warnings("zero_optimisation: {stage: 2}"), "key is zero_optimization\n");
  CHECK_HAS(warnings("stage: 2"), "key is zero_optimization.stage\n");
  CHECK_HAS(warnings("micro_batch_size_per_gpu: 2"), "key is train_micro_batch_size_per_gpu");
  CHECK_HAS(warnings("'zero_optimization.stage': 2"), "nested blocks");
}

TEST_CASE("keys that contradict each other are both named") {
  const auto names_both = [](const char* key, const char* value, const char* other,
                             const char* other_value) {
    const std::string error = error_of<InputError>(
        [&] { settings_of(Config().set(key, value).set(other, other_value)); });
    CHECK_HAS(error, key);
    CHECK_HAS(error, other);
  };
  names_both("bf16.enabled", "true", "fp16.enabled", "true");
  names_both("zerort.reduction.average", "in_collective", "zerort.reduction.algorithm", "ordered");
  names_both("zerort.reduction.average", "before", "zerort.reduction.algorithm", "hierarchical");
  names_both("zerort.reduction.average", "tokens", "gradient_allreduce_op", "sum");
  CHECK(read("zerort: {'reduction.average': 'before'}").reduction.algorithm ==
        ReductionAlgorithm::native);
}

TEST_CASE("batch sizes follow from each other") {
  using Sizes = std::pair<std::int64_t, std::int64_t>;
  const auto sizes = [](const char* total, const char* micro, const char* rounds, int ranks,
                        const char* tensor = "1") {
    const BatchSizes batch =
        resolve_batch(settings_of(Config()
                                      .set("train_batch_size", total)
                                      .set("train_micro_batch_size_per_gpu", micro)
                                      .set("gradient_accumulation_steps", rounds)
                                      .set("tensor_parallel.autotp_size", tensor)),
                      ranks);
    return Sizes(batch.micro_batch_size, batch.micro_batches);
  };
  CHECK(sizes("32", "4", "2", 4) == Sizes(4, 8));
  CHECK(sizes("32", "4", "null", 3) == Sizes(4, 8));
  CHECK(sizes("32", "null", "2", 4) == Sizes(4, 8));
  CHECK(sizes("null", "4", "2", 4) == Sizes(4, 8));
  CHECK(sizes("32", "null", "null", 4) == Sizes(8, 4));
  CHECK(sizes("32", "null", "null", 3) == Sizes(16, 2));
  CHECK(sizes("32", "auto", "auto", 4) == Sizes(1, 32));
  CHECK(sizes("32", "auto", "2", 4) == Sizes(4, 8));
  CHECK(sizes("auto", "auto", "auto", 4) == Sizes(1, 4));
  CHECK(sizes("null", "4", "2", 4, "2") == Sizes(4, 4));
  CHECK_HAS(error_of([&] { sizes("32", "4", "2", 3); }), "gradient_accumulation_steps 2 x 3 ranks");
  CHECK_HAS(error_of([&] { sizes("30", "4", "null", 1); }), "must be a multiple");
  CHECK_HAS(error_of([&] { sizes("7", "null", "2", 2); }), "does not split");
  CHECK_HAS(error_of([&] { sizes("8", "1", "null", 3, "2"); }), "autotp_size is 2; it must divide");
}

TEST_CASE("a supplied batch size yields to two in the file") {
  Config config = Config::parse("train_batch_size: 32\ngradient_accumulation_steps: 2");
  config.supply("train_micro_batch_size_per_gpu", "3");
  CHECK(resolve_batch(settings_of(config), 2).micro_batch_size == 8);
}

TEST_CASE("the table of keys is consistent") {
  for (const cfg::Key& key : cfg::all_keys()) {
    CAPTURE(key.path);
    CHECK(cfg::find_key(key.path)->type.kind == key.type.kind);
    CHECK((key.store != nullptr) == (key.fate == cfg::Fate::honoured));
    CHECK_FALSE(cfg::is_block(key.path));
    if (!key.fallback.empty()) CHECK(cfg::value_of(cfg::parse_value(key.fallback, ""), key.type));
    for (const std::string_view earlier : {key.only.path, key.needs.path, key.follows}) {
      if (earlier.empty()) continue;
      REQUIRE(cfg::find_key(earlier) != nullptr);
      CHECK(cfg::find_key(earlier) < &key);
    }
  }
  for (const cfg::Alias& alias : cfg::all_aliases()) {
    CHECK((cfg::find_key(alias.path) != nullptr || cfg::is_block(alias.path)));
  }
}

TEST_CASE("zerort.state is full unless it, or DeepSpeed's BF16 state, asks for less") {
  CHECK(read("{}").state == StateKind::full);
  CHECK(read(R"({"zerort": {"state": "compact"}})").state == StateKind::compact);
  CHECK_HAS(refusal(R"({"zerort": {"state": "int8"}})"), "zerort.state is \"int8\"");

  const std::string key = GENERATE("bf16_optimizer_states", "bf16_master_weights_and_grads");
  const auto with = [&](const std::string& enabled, const std::string& rest = "") {
    return read(R"({"bf16": {"enabled": )" + enabled + ", \"" + key + "\": true}" + rest + "}");
  };
  CHECK(with("true").state == StateKind::compact);
  CHECK_HAS(joined(with("true").notes), key + ": zerort.state is compact");
  CHECK(with("false").state == StateKind::full);
  CHECK_HAS(joined(with("false").notes), key + ": no effect here");
  const Settings overruled = with("true", R"(, "zerort": {"state": "full"})");
  CHECK(overruled.state == StateKind::full);
  CHECK_HAS(joined(overruled.notes), key + ": no effect here; zerort.state is given as full");
}

}  // namespace zerort::test
