// torch_llama as a user runs it, beside the records of transformers and PEFT.
#include <zerort/safetensors.hpp>

#include "tests/llama/models.hpp"
#include "tests/support/child.hpp"
#include "tests/support/metrics.hpp"

namespace llama::test {
namespace {

using zerort::test::column_of;
using zerort::test::names_in;
using zerort::test::Words;

struct Run {
  zerort::test::Finished finished;
  std::string metrics;
};

/// Three micro-batches a step, so on two ranks one sits out a round.
Run run(int ranks, const std::filesystem::path& model, Words flags, int steps = 5) {
  const Scratch scratch;
  const auto tokens = model_folder(model.filename()) / "tokens.safetensors";
  flags.insert(flags.begin(), {ZERORT_BIN_DIR "/torch_llama", "--config",
                               ZERORT_SOURCE_DIR "/tests/llama/config.json", "--model", model,
                               "--tokens", tokens, "--context=16", "--steps", std::to_string(steps),
                               "--metrics", scratch / "metrics"});
  auto finished = zerort::test::run_to_end(zerort::test::launched(ranks, std::move(flags)));
  return {std::move(finished), contents_of(scratch / "metrics")};
}

void check_follows(const Run& found, const std::filesystem::path& record, double tolerance = 1e-4) {
  CAPTURE(record, found.finished.err);
  REQUIRE(found.finished.code == 0);
  for (const char* name : {"loss", "grad_norm"}) {
    const std::vector<double> expected = column_of(contents_of(record), name);
    REQUIRE(expected.size() == 5);
    CHECK_THAT(column_of(found.metrics, name),
               Catch::Matchers::Approx(expected).epsilon(tolerance));
  }
}

}  // namespace

TEST_CASE("a full fine-tune follows transformers' losses and norms") {
  for (const auto& [name, stage] : {std::pair{"llama3", "3"}, {"qwen2", "3"}, {"qwen2", "1"}}) {
    const auto model = model_folder(name);
    check_follows(run(2, model, {std::string("--set=zero_optimization.stage=") + stage}),
                  model / "transformers.jsonl");
  }
}

TEST_CASE("LoRA follows PEFT's losses and norms") {
  for (const auto& [name, stage] : {std::pair{"llama3", "2"}, {"qwen2", "3"}}) {
    const auto model = model_folder(name);
    check_follows(
        run(2, model, {"--lora=2", std::string("--set=zero_optimization.stage=") + stage}),
        model / "peft.jsonl");
  }
}

TEST_CASE("recomputation changes no loss or norm, even where a layer's input has no gradient") {
  const auto model = model_folder("qwen2");
  check_follows(run(2, model, {"--recompute"}), model / "transformers.jsonl");
  check_follows(run(2, model, {"--recompute", "--lora=2"}), model / "peft.jsonl");
}

TEST_CASE("the 16-bit types follow the FP32 curve") {
  const auto model = model_folder("llama3");
  check_follows(run(2, model, {"--set=bf16.enabled=true"}), model / "transformers.jsonl", 5e-2);
  check_follows(run(1, model, {"--lora=2", R"(--set=fp16={"enabled": true, "loss_scale": 64})"}),
                model / "peft.jsonl", 1e-2);
}

TEST_CASE("an export has the trained weights, and the model's own config and tokenizer") {
  const Scratch scratch;
  const auto model = model_folder("llama3");
  const auto tuned = scratch / "llama3";
  REQUIRE(run(2, model, {"--export", tuned}, 4).finished.code == 0);
  CHECK(names_in(tuned) == Words{".zerort-export", "chat_template.jinja", "config.json",
                                 "generation_config.json", "model.safetensors", "tokenizer.json",
                                 "tokenizer_config.json"});
  CHECK(contents_of(tuned / "tokenizer.json") == contents_of(model / "tokenizer.json"));
  CHECK_HAS(contents_of(tuned / "config.json"), R"("dtype": "float32")");

  // At a rate of 0, the export meets the fifth batch as transformers did after four steps.
  const Run again = run(1, tuned, {"--set=optimizer.params.lr=0"});
  CHECK(column_of(again.metrics, "loss").at(4) ==
        Approx(column_of(contents_of(model / "transformers.jsonl"), "loss").at(4)).epsilon(1e-4));
}

TEST_CASE("an adapter has its targets' factors alone, under PEFT's names") {
  const Scratch tuned;
  const Words flags{"--lora=3", "--lora-alpha=5", "--lora-targets=v_proj", "--export-dtype=bf16",
                    "--export", tuned.path()};
  REQUIRE(run(2, model_folder("qwen2"), flags, 1).finished.code == 0);
  std::string tensors;
  const zerort::SafetensorsReader adapter(tuned / "adapter_model.safetensors");
  for (const std::string& name : adapter.names()) {
    CHECK(adapter.find(name)->type == zerort::DType::bf16);
    tensors += name + " " + adapter.find(name)->shape.to_string() + "\n";
  }
  CHECK(tensors ==
        "base_model.model.model.layers.0.self_attn.v_proj.lora_A.weight [3, 16]\n"
        "base_model.model.model.layers.0.self_attn.v_proj.lora_B.weight [8, 3]\n"
        "base_model.model.model.layers.1.self_attn.v_proj.lora_A.weight [3, 16]\n"
        "base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight [8, 3]\n");
  CHECK_HAS(contents_of(tuned / "adapter_config.json"), R"("lora_alpha": 5,)");
  CHECK_HAS(contents_of(tuned / "adapter_config.json"), R"("r": 3,)");
  CHECK(exists(tuned / "tokenizer.json"));
}

TEST_CASE("a run resumes on other ranks with the same bits, but not with other adapters") {
  const Scratch scratch;
  const auto model = model_folder("qwen2");
  const std::string saved = scratch / "saved";
  run(1, model, {"--lora=2", "--export", scratch / "unbroken"});
  run(2, model, {"--lora=2", "--checkpoints", saved}, 2);

  const Run refused = run(1, model, {"--lora=2", "--lora-alpha=1", "--checkpoints", saved});
  CHECK(refused.finished.code == 2);
  CHECK_HAS(refused.finished.err, R"(it has "--lora 2 --lora-alpha 4 )");
  CHECK_HAS(refused.finished.err, R"(and this run "--lora 2 --lora-alpha 1 )");

  const Run resumed =
      run(1, model, {"--lora=2", "--checkpoints", saved, "--export", scratch / "resumed"});
  CHECK(column_of(resumed.metrics, "step") == std::vector<double>{3, 4, 5});
  const std::string weights = contents_of(scratch / "resumed/adapter_model.safetensors");
  CHECK(
      (!weights.empty() && weights == contents_of(scratch / "unbroken/adapter_model.safetensors")));
}

}  // namespace llama::test
