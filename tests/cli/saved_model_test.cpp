#include <fmt/core.h>

#include "base/blocks.hpp"
#include "base/json.hpp"
#include "base/safetensors_header.hpp"
#include "tests/support/check.hpp"
#include "tests/support/child.hpp"
#include "zerort/zerort.hpp"

namespace zerort::test {
namespace {

using Tensors = std::vector<TensorInfo>;

/// The data is a hole in the file, so a model of any size takes no space.
void save_hollow(const std::filesystem::path& file, const Tensors& tensors) {
  set_contents(file, safetensors_header(tensors));
  std::uintmax_t size = file_size(file);
  for (const TensorInfo& tensor : tensors) size += bytes_of(tensor.type, tensor.shape.elements());
  resize_file(file, size);
}

constexpr int kSmolLayers = 30;
const TensorInfo kSmolTokens{"model.embed_tokens.weight", DType::bf16, {49152, 576}};
const TensorInfo kSmolNorm{"model.norm.weight", DType::bf16, {576}};
const TensorInfo kSmolHead{"lm_head.weight", DType::bf16, {49152, 576}};

Tensors smol_layer(int layer) {
  Tensors tensors;
  for (const auto& [name, shape] :
       std::vector<std::pair<std::string, Shape>>{{"input_layernorm", {576}},
                                                  {"mlp.down_proj", {576, 1536}},
                                                  {"mlp.gate_proj", {1536, 576}},
                                                  {"mlp.up_proj", {1536, 576}},
                                                  {"post_attention_layernorm", {576}},
                                                  {"self_attn.k_proj", {192, 576}},
                                                  {"self_attn.o_proj", {576, 576}},
                                                  {"self_attn.q_proj", {576, 576}},
                                                  {"self_attn.v_proj", {192, 576}}}) {
    tensors.push_back({fmt::format("model.layers.{}.{}.weight", layer, name), DType::bf16, shape});
  }
  return tensors;
}

/// SmolLM2-135M's shapes. transformers counts 134,515,008 parameters in it.
struct SmolFolder : Scratch {
  explicit SmolFolder(const Tensors& more = {}, const std::string& keys = "") {
    tensors.insert(tensors.end(), more.begin(), more.end());
    for (int layer = 0; layer < kSmolLayers; ++layer) {
      for (const TensorInfo& tensor : smol_layer(layer)) tensors.push_back(tensor);
    }
    save_hollow(*this / "model.safetensors", tensors);
    set_contents(*this / "config.json", R"({"architectures": ["LlamaForCausalLM"])" + keys + "}");
  }

  Tensors tensors{kSmolTokens, kSmolNorm};
};

constexpr std::string_view kGpuConfig =
    R"({"bf16": {"enabled": true}, "zerort": {"device": "cuda"}})";

Finished plan_saved(const std::filesystem::path& model, const Words& options = {}) {
  const Scratch scratch;
  set_contents(scratch / "ds.json", kGpuConfig);
  Words words{ZERORT_BIN_DIR "/zerort", "plan",    "--model", model,
              scratch / "ds.json",      "--ranks", "4"};
  words.insert(words.end(), options.begin(), options.end());
  return run_to_end(std::move(words));
}

std::string refusal_of(const std::filesystem::path& model, const Words& options = {}) {
  const Finished run = plan_saved(model, options);
  CHECK(run.code == 2);
  return run.err;
}

}  // namespace

TEST_CASE("a folder's plan is that of the model as its program declares it") {
  const bool tied = GENERATE(true, false);
  Model model;
  const Parameter tokens = model.add_unit("tokens").add(kSmolTokens.name, kSmolTokens.shape);
  for (int layer = 0; layer < kSmolLayers; ++layer) {
    Unit unit = model.add_unit(std::to_string(layer));
    for (const TensorInfo& tensor : smol_layer(layer)) unit.add(tensor.name, tensor.shape);
  }
  Unit head = model.add_unit("head");
  if (!tied) head.add(kSmolHead.name, kSmolHead.shape);
  head.add(kSmolNorm.name, kSmolNorm.shape);
  if (tied) head.tie(kSmolHead.name, tokens);

  const SmolFolder folder(tied ? Tensors{} : Tensors{kSmolHead},
                          fmt::format(R"(, "tie_word_embeddings": {})", tied));
  const Json plan = Json::parse(plan_saved(folder.path(), {"--json"}).out);
  for (int stage = 0; stage < 4; ++stage) {
    const Config config =
        Config::parse(kGpuConfig).set("zero_optimization.stage", std::to_string(stage));
    const std::vector<MemoryUse> uses = plan_memory(config, model, 4, 8).allocated;
    for (const char* label : {"weights", "moments", "gradient buffers", "gather buffers"}) {
      CAPTURE(stage, label);
      const auto use = std::ranges::find(uses, label, &MemoryUse::label);
      CHECK(plan["stages"][stage]["memory"][label].get<std::int64_t>() ==
            (use == uses.end() ? 0 : use->peak_bytes));
    }
  }
}

TEST_CASE("plan takes integer weights to be frozen, in their own type") {
  const auto bytes = [](const SmolFolder& folder, const char* label) {
    const Json plan = Json::parse(plan_saved(folder.path(), {"--json"}).out);
    return plan["stages"][0]["memory"][label].get<std::int64_t>();
  };
  const SmolFolder plain;
  const SmolFolder quantized({{"model.layers.0.qweight", DType::i32, {1 << 20}}});
  CHECK(bytes(quantized, "weights") - bytes(plain, "weights") == 4 << 20);
  CHECK(bytes(quantized, "moments") == bytes(plain, "moments"));
}

TEST_CASE("plan counts a tied matrix once, and no buffers, however the model was saved") {
  const SmolFolder once;
  const std::string expected = plan_saved(once.path()).out;
  CHECK_HAS(expected,
            "134515008 parameters, 134515008 trainable, in 30 layers with tied embeddings");
  CHECK(plan_saved(once / "model.safetensors").out == expected);

  const SmolFolder twice({kSmolHead,
                          {"model.layers.0.self_attn.rotary_emb.inv_freq", DType::f32, {32}},
                          {"model.layers.0.attn.bias", DType::u8, {1, 1, 64, 64}},
                          {"model.position_ids", DType::i64, {1, 64}}});
  CHECK(plan_saved(twice.path()).out == expected);

  Json index;
  for (const int shard : {1, 2}) {
    const std::string name = fmt::format("model-0000{}-of-00002.safetensors", shard);
    const auto middle = once.tensors.begin() + 100;
    const Tensors part =
        shard == 1 ? Tensors(once.tensors.begin(), middle) : Tensors(middle, once.tensors.end());
    save_hollow(once / name, part);
    for (const TensorInfo& tensor : part) index["weight_map"][tensor.name] = name;
  }
  set_contents(once / "model.safetensors.index.json", index.dump());
  remove(once / "model.safetensors");
  CHECK(plan_saved(once.path()).out == expected);
  CHECK(plan_saved(once / "model.safetensors.index.json").out == expected);
  CHECK_HAS(refusal_of(once / "model-00001-of-00002.safetensors"), "is one shard of a model");
  remove(once / "model-00002-of-00002.safetensors");
  CHECK_HAS(refusal_of(once.path()), "model-00002-of-00002.safetensors: No such file");
}

TEST_CASE("plan reads only the header of a file that is larger than memory") {
  const Scratch folder;
  Tensors tensors;
  for (int layer = 0; layer < 100; ++layer) {
    tensors.push_back({fmt::format("{}.weight", layer), DType::f32, {10'000, 100'000}});
  }
  save_hollow(folder / "big.safetensors", tensors);
  CHECK_HAS(plan_saved(folder / "big.safetensors").out,
            "100000000000 parameters, 100000000000 trainable, in 100 layers, in bf16");
}

TEST_CASE("plan gives state only to what is trainable") {
  const SmolFolder base;
  CHECK_HAS(
      plan_saved(base.path(), {"--trainable", "lm_head.*", "--trainable", "*.2?.*.q_proj.*"}).out,
      fmt::format("134515008 parameters, {} trainable", 49152 * 576 + 10 * 576 * 576));

  const Scratch adapter;
  const std::string prefix = "base_model.model.model.layers.3.self_attn.q_proj.";
  save_hollow(adapter / "adapter_model.safetensors",
              {{prefix + "lora_A.weight", DType::f32, {8, 576}},
               {prefix + "lora_B.weight", DType::f32, {576, 8}}});
  Words options{"--model", adapter.path(), "--trainable", "*.lora_*"};
  CHECK_HAS(plan_saved(base.path(), options).out,
            "134524224 parameters, 9216 trainable, in 30 layers");
  options.emplace_back("--json");
  const Json memory = Json::parse(plan_saved(base.path(), options).out)["stages"][0]["memory"];
  CHECK(memory["moments"].get<int>() == 8 * 9216);
  CHECK(memory["weights"].get<double>() == Approx(2 * 134524224).epsilon(1e-3));
}

TEST_CASE("plan names what is wrong with a saved model, or with a pattern") {
  const SmolFolder folder;
  CHECK_HAS(refusal_of(folder.path(), {"--trainable", "*.weight", "--trainable", "q_proj"}),
            "--trainable 'q_proj' matches no parameter");
  CHECK_HAS(refusal_of(folder.path(), {"--parameters", "1B"}), "--parameters");
  CHECK_HAS(refusal_of(folder.path(), {"--set", "tensor_parallel.autotp_size=2"}), "autotp_size");
  CHECK_HAS(refusal_of(folder / "absent"), "absent: No such file");
  CHECK_HAS(refusal_of(Scratch().path()), "has neither model.safetensors nor");
  CHECK_HAS(refusal_of(SmolFolder({}, ",").path()), "config.json: ");
  save_hollow(folder / "empty.safetensors", {});
  CHECK_HAS(refusal_of(folder / "empty.safetensors"), "it has no parameters");
  resize_file(folder / "model.safetensors", 1 << 20);
  CHECK_HAS(refusal_of(folder.path()), "the file is truncated");
}

}  // namespace zerort::test
