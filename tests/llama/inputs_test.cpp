// What torch_llama makes of a folder and its flags, before it trains.
#include <optional>
#include <utility>

#include "tests/llama/models.hpp"
#include "torch_llama/training/job.hpp"

namespace llama::test {
namespace {

/// A copy of a model, to change.
struct Folder {
  explicit Folder(const std::string& name)
      : original_config(contents_of(model_folder(name) / "config.json")) {
    copy(model_folder(name), scratch.path());
  }

  /// Of two equal keys the last counts, as it does in Python.
  Folder& with(const std::string& keys) {
    set_contents(scratch / "config.json",
                 original_config.substr(0, original_config.rfind('}')) + ", " + keys + "}");
    return *this;
  }

  /// Rewrites model.safetensors with one more tensor.
  void add_tensor(const zerort::TensorInfo& added, const std::vector<float>& values) const {
    const zerort::SafetensorsReader before(scratch / "model.safetensors");
    std::vector<zerort::TensorInfo> tensors{added};
    for (const std::string& name : before.names()) {
      if (name != added.name) tensors.push_back(*before.find(name));
    }
    zerort::SafetensorsWriter after(scratch / "model.safetensors", tensors);
    for (const zerort::TensorInfo& tensor : tensors) {
      after.write(tensor.name == added.name ? values : read(tensor.name));
    }
    after.finish();
  }

  std::vector<float> read(const std::string& name) const {
    const zerort::SafetensorsReader weights(scratch / "model.safetensors");
    std::vector<float> values(weights.find(name)->shape.elements());
    weights.read(name, values);
    return values;
  }

  Job job() const {
    std::optional<Job> made;
    zerort::World::run_threads(1,
                               [&](zerort::World& world) { made.emplace(world, config, flags); });
    return *made;
  }

  std::string refusal() const {
    return zerort::test::error_of<zerort::InputError>([&] { job(); });
  }

  Scratch scratch;
  std::string original_config;
  zerort::Config config;
  Options flags{.run = {.tokens = scratch / "tokens.safetensors", .model = scratch.path()}};
};

}  // namespace

TEST_CASE("RoPE has transformers' frequencies, from the old keys and from the new") {
  const std::string llama3 = R"("factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                                "original_max_position_embeddings": 8192)";
  const std::string old_keys = R"("rope_parameters": null, "rope_theta": 500000)";
  // inv_freq of transformers' LlamaRotaryEmbedding.
  const std::vector<float> plain{1, 0.037606031F, 0.0014142134F, 5.3182957e-05F};
  const std::vector<float> linear{0.25F, 0.0094015077F, 0.00035355336F, 1.3295739e-05F};
  const std::vector<float> scaled{1, 0.037606031F, 0.00042955671F, 1.6619674e-06F};
  const std::pair<std::string, std::vector<float>> cases[] = {
      {old_keys, plain},
      {R"("rope_parameters": {"rope_type": "default", "rope_theta": 5e5})", plain},
      {old_keys + R"(, "rope_scaling": {"type": "linear", "factor": 4})", linear},
      {old_keys + R"(, "rope_scaling": {"rope_type": "llama3", )" + llama3 + "}", scaled},
      {R"("rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, )" + llama3 + "}", scaled}};
  Folder folder("llama3");
  for (const auto& [keys, expected] : cases) {
    CAPTURE(keys);
    CHECK_THAT(folder.with(keys).job().architecture.rope_frequencies,
               Catch::Matchers::Approx(expected).epsilon(1e-6));
  }
}

TEST_CASE("a RoPE option that torch_llama lacks, or that is given two ways, is refused by name") {
  const std::pair<const char*, const char*> cases[] = {
      {R"("rope_scaling": {"type": "yarn", "factor": 4})",
       R"(rope_scaling.type is "yarn"; it must be "default", "linear" or "llama3")"},
      {R"("rope_parameters": {"rope_type": "dynamic"})",
       R"(rope_parameters.rope_type is "dynamic")"},
      {R"("rope_parameters": {"factor": 2})", "rope_parameters.factor is 2; it must be left out"},
      {R"("rope_parameters": {"rope_type": "llama3", "factor": 8})", "low_freq_factor is missing"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor is 0.5"},
      {R"("rope_parameters": "llama3")", "it must be an object"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor is 0.5; it must be 1"},
      {R"("rope_interleaved": true)", "rope_interleaved is true"},
      {R"("rope_theta": 7)",
       "rope_theta is 7; it must be left out, or the same as rope_parameters"},
      {R"("rope_scaling": {"type": "linear", "factor": 2})", "or say what rope_parameters does"}};
  Folder folder("llama3");
  for (const auto& [keys, message] : cases) CHECK_HAS(folder.with(keys).refusal(), message);
}

TEST_CASE("another architecture, or sizes that do not fit, are refused by name") {
  const std::pair<const char*, const char*> cases[] = {
      {R"("model_type": "qwen3")", R"(model_type is "qwen3"; it must be "llama" or "qwen2")"},
      {R"("architectures": ["Qwen2ForSequenceClassification"])", "ForSequenceClassification"},
      {R"("quantization_config": {"quant_method": "awq"})", "quantization_config is {"},
      {R"("auto_map": {"AutoModel": "own.Model"})", "auto_map is {"},
      {R"("hidden_act": "gelu")", R"(hidden_act is "gelu")"},
      {R"("attention_dropout": 0.1)", "attention_dropout is 0.1"},
      {R"("is_causal": false)", "is_causal is false"},
      {R"("use_sliding_window": true)", "use_sliding_window is true"},
      {R"("layer_types": ["full_attention", "sliding_attention"])", "layer_types is ["},
      {R"("hidden_size": null)", "hidden_size is missing"},
      {R"("num_key_value_heads": 3)", "it must be a divisor of num_attention_heads, 4"},
      {R"("num_attention_heads": 6)", "num_attention_heads is 6"},
      {R"("head_dim": 3)", "head_dim is 3; it must be even"},
      {R"("pad_token_id": 27)", "pad_token_id is 27"},
      {R"("tie_word_embeddings": "yes")", "it must be true or false"},
      {R"("tie_word_embeddings": false)", "lm_head.weight is missing"},
      {R"("intermediate_size": 8)", "gate_proj.weight is [20, 16]; config.json makes it [8, 16]"},
      {R"("num_hidden_layers": 1)", "model.layers.1.input_layernorm.weight is no part of"}};
  Folder folder("qwen2");
  for (const auto& [keys, message] : cases) CHECK_HAS(folder.with(keys).refusal(), message);

  std::filesystem::remove(folder.scratch / "model.safetensors");
  CHECK_HAS(folder.with(R"("use_cache": false)").refusal(), "has neither model.safetensors nor");
  set_contents(folder.scratch / "adapter_config.json", "{}");
  CHECK_HAS(folder.refusal(), "holds an adapter; give a whole model");
}

TEST_CASE("a folder may repeat a tied table and RoPE's frequencies, but not contradict the tie") {
  const Folder folder("qwen2");
  const zerort::TensorInfo head{"lm_head.weight", zerort::DType::f32, {27, 16}};
  std::vector<float> table = folder.read("model.embed_tokens.weight");
  folder.add_tensor(head, table);
  folder.add_tensor({"model.layers.0.self_attn.rotary_emb.inv_freq", head.type, {2}}, {1, 0.01F});
  CHECK(folder.refusal() == "(no error)");
  table.back() += 1;
  folder.add_tensor(head, table);
  CHECK_HAS(folder.refusal(), "lm_head.weight differs from model.embed_tokens.weight");
}

TEST_CASE("what a resumed run must repeat depends on the model's weights, and not on its place") {
  const Folder folder("qwen2");
  const std::string before = folder.job().lasting_flags;
  CHECK(Folder("qwen2").job().lasting_flags == before);
  const zerort::TensorInfo tuned{"model.layers.1.mlp.up_proj.weight", zerort::DType::f32, {20, 16}};
  std::vector<float> values = folder.read(tuned.name);
  for (float& value : values) value *= 1.01F;
  folder.add_tensor(tuned, values);
  CHECK(folder.job().lasting_flags != before);
}

TEST_CASE("flags that are missing, misspelt or of no effect are refused") {
  Folder folder("qwen2");
  const lm::Options given = folder.flags.run;
  const auto refusal = [&](const Options& flags) {
    folder.flags = flags;
    return folder.refusal();
  };
  CHECK_HAS(refusal({.run = {.model = given.model}}), "--model and --tokens are both needed");
  CHECK_HAS(refusal({.run = given, .lora_alpha = 4}), "need --lora");
  CHECK_HAS(refusal({.run = given, .lora_rank = 2, .lora_targets = "q_proj, query"}),
            R"(--lora-targets has "query"; it must choose among down_proj, gate_proj)");
  CHECK_HAS(refusal({.run = given, .lora_rank = 2, .lora_targets = ","}), R"(has "")");
  CHECK_HAS(refusal({.run = given, .lora_rank = 17}), "at most the model's width, 16");
  CHECK_HAS(refusal({.run = {.tokens = given.tokens, .model = "Qwen/Qwen2-0.5B"}}),
            "--model Qwen/Qwen2-0.5B is not a folder");
  CHECK_HAS(refusal({.run = {.tokens = "input.txt", .model = given.model}}), "input.txt is a text");
  CHECK_HAS(refusal({.run = given, .export_dtype = "bf16"}), "--export-dtype needs --export");
  folder.flags.run.export_folder = folder.scratch / "tuned";
  folder.flags.export_dtype = "int8";
  CHECK_HAS(folder.refusal(), "--export-dtype is int8; it must be fp32, bf16 or fp16");
  folder.config.set("tensor_parallel.autotp_size", "2");
  CHECK_HAS(refusal({.run = given}), "autotp_size must be 1");
}

TEST_CASE("an export neither replaces the model's files, nor mixes with another kind") {
  Folder folder("qwen2");
  folder.flags.run.export_folder = folder.scratch.path();
  CHECK_HAS(folder.refusal(), "that would replace its chat_template.jinja");

  const Scratch adapter;
  set_contents(adapter / ".zerort-export", "adapter_config.json\n");
  set_contents(adapter / "adapter_config.json", "{}");
  folder.flags.run.export_folder = adapter.path();
  CHECK_HAS(folder.refusal(), "an export of another kind, whose adapter_config.json");
  folder.flags.lora_rank = 2;
  CHECK(folder.refusal() == "(no error)");
}

}  // namespace llama::test
