#include <zerort/safetensors.hpp>

#include "tests/gpt/runs.hpp"

namespace gpt::test {
namespace {

/// A folder for a model of 10 tokens, with a token file.
struct ModelFolder {
  ModelFolder() {
    write_config("");
    write_tokens({0, 9, 3, 4, 5, 1});
    write_tensors(options.run.model + "/model.safetensors", tensors);
  }

  void write_config(const std::string& more) const {
    write_file(scratch / "config.json",
               R"({"vocab_size": 10, "n_positions": 4, "n_layer": 1, "n_head": 2, "n_embd": 4)" +
                   more + "}");
  }

  void write_tokens(const std::vector<Token>& tokens) const {
    zerort::SafetensorsWriter writer(options.run.tokens,
                                     {{"tokens", zerort::DType::i32, {std::ssize(tokens)}}});
    writer.write(tokens);
    writer.finish();
  }

  /// Every value is a half.
  static void write_tensors(const std::string& file, const std::vector<zerort::TensorInfo>& all) {
    zerort::SafetensorsWriter writer(file, all);
    for (const zerort::TensorInfo& tensor : all) {
      if (tensor.type == zerort::DType::i32) {
        writer.write(std::vector<std::int32_t>(tensor.shape.elements()));
      } else {
        writer.write(std::vector<float>(tensor.shape.elements(), 0.5F));
      }
    }
    writer.finish();
  }

  std::string refusal_of_tensors() const {
    write_tensors(options.run.model + "/model.safetensors", tensors);
    return refusal(options);
  }

  Scratch scratch;
  Options options{
      .run = {.tokens = scratch / "tokens.safetensors", .model = scratch.path(), .steps = 0}};
  std::vector<zerort::TensorInfo> tensors =
      Architecture{.vocabulary = 10, .positions = 4, .layers = 1, .heads = 2, .width = 4}.tensors();
};

}  // namespace

TEST_CASE("an export from a tensor group loads as the same weights on other ranks") {
  const Scratch scratch;
  Options options = small_model();
  options.run.export_folder = scratch / "model";
  const Run trained =
      run(4, shipped_config("zero3.json").set("tensor_parallel.autotp_size", "2"), options);

  const Options again{.run = {.model = scratch / "model", .steps = 0}, .sample = 0};
  CHECK((run(3, shipped_config("zero2.json"), again).weights == trained.weights));
}

TEST_CASE("an export replaces one of release 96dbe43, but not a model that transformers saved") {
  const Scratch scratch;
  Options options = small_model();
  options.run.export_folder = scratch.path();
  for (const char* name : {"config.json", "merges.txt", "vocab.json"})
    write_file(scratch / name, "");
  // The length of a header, and how each writer begins it.
  const std::string start = std::string(8, ' ') + R"({"__metadata__":{"format":"pt"},)";
  write_file(scratch / "model.safetensors",
             start + R"("transformer.h.0.attn.c_attn.bias":{"dtype":"F32","shape":[48],)");
  CHECK_HAS(refusal(options), "that would replace its config.json");

  write_file(scratch / "model.safetensors",
             start + R"("transformer.wte.weight":{"dtype":"F32","shape":[256, 16],)");
  const Run trained = run(1, {}, options);
  CHECK((run(1, {}, {.run = {.model = scratch.path(), .steps = 0}, .sample = 0}).weights ==
         trained.weights));
}

TEST_CASE("a model loads from 16-bit tensors with no prefix, beside ones that it does not need") {
  ModelFolder folder;
  for (zerort::TensorInfo& tensor : folder.tensors) {
    tensor = {tensor.name.substr(tensor.name.find('.') + 1), zerort::DType::f16, tensor.shape};
  }
  folder.tensors.push_back({"h.0.attn.bias", zerort::DType::i32, {1, 1, 4, 4}});
  REQUIRE(folder.refusal_of_tensors() == "(no error)");
  CHECK(run(2, {}, folder.options).weights == std::vector<float>(308, 0.5F));
}

TEST_CASE("a missing, misshapen or wrongly typed tensor is refused by name") {
  ModelFolder folder;
  zerort::TensorInfo& tensor = folder.tensors[4];
  tensor.shape = {12, 4};
  CHECK_HAS(folder.refusal_of_tensors(),
            "transformer.h.0.attn.c_attn.weight is [12, 4]; config.json makes it [4, 12]");
  tensor = {tensor.name, zerort::DType::i32, {4, 12}};
  CHECK_HAS(folder.refusal_of_tensors(), "transformer.h.0.attn.c_attn.weight is int32");
  tensor.name = "other";
  CHECK_HAS(folder.refusal_of_tensors(), "transformer.h.0.attn.c_attn.weight is missing");
}

TEST_CASE("a config.json of another architecture is refused by key") {
  const ModelFolder folder;
  const std::pair<const char*, const char*> cases[] = {
      {R"(, "model_type": "llama")", R"(model_type is "llama"; it must be "gpt2")"},
      {R"(, "activation_function": "relu")", R"(activation_function is "relu")"},
      {R"(, "tie_word_embeddings": false)", "tie_word_embeddings is false"},
      {R"(, "n_inner": 0)", "n_inner is 0; it must be a whole number from 1"},
      {R"(, "n_inner": "wide")", R"(n_inner is "wide")"},
      {R"(, "layer_norm_epsilon": [])", "layer_norm_epsilon is []"},
      {", ", "config.json is not JSON"}};
  for (const auto& [more, message] : cases) {
    folder.write_config(more);
    CHECK_HAS(refusal(folder.options), message);
  }
}

TEST_CASE("data that does not fit the model is refused") {
  ModelFolder folder;
  folder.write_tokens({0, 1, 2, 10, 4});
  CHECK_HAS(refusal(folder.options), "holds the token 10, but the model's are 0 to 9");
  folder.options.run.tokens = folder.scratch / "model.safetensors";
  CHECK_HAS(refusal(folder.options), "has no int32 tensor named \"tokens\"");
  folder.options.run.tokens = "";
  CHECK_HAS(refusal(folder.options), "does not read bytes; give it --tokens");
  folder.options.run.context = 5;
  CHECK_HAS(refusal(folder.options), "has only 4 positions");
}

TEST_CASE("tokens are spelt as in GPT-2's vocab.json") {
  const Scratch scratch;
  write_file(scratch / "vocab.json", R"({"Ġthe": 262, "Ċ": 198, "Ã©": 2634})");
  CHECK(Vocabulary(scratch.path()).decode(std::vector<Token>{262, 2634, 198, 7}) == " theé\n<7>");
  CHECK(Vocabulary().decode(std::vector<Token>{0, 32, 65, 173, 255}) ==
        std::string("\0 A\xAD\xFF", 5));
}

}  // namespace gpt::test
