#include "tests/gpt/runs.hpp"

namespace gpt::test {

TEST_CASE("a missing, empty or too short text is refused by name") {
  const Scratch scratch;
  Options options = small_model();
  options.data = scratch / "text.txt";
  CHECK_HAS(refusal(options), "text.txt: No such file");
  write_file(options.data, "");
  CHECK_HAS(refusal(options), "text.txt is empty");
  write_file(options.data, "12345678");
  CHECK_HAS(refusal(options), "text.txt is too short: it has 8 tokens, and a context of 8 needs");
  options.data = scratch.path();
  CHECK_HAS(refusal(options), "Is a directory");
}

TEST_CASE("the shortest text, of any bytes, is one sequence and its targets") {
  const Scratch scratch;
  write_file(scratch / "bytes", std::string("\0\xFF\r\n", 4));
  const Corpus corpus = Corpus::from_text(scratch / "bytes");
  corpus.check(3, kBytes);
  const Batch batch = corpus.batch(7, 2, 3, 0);
  CHECK(batch.inputs == std::vector<Token>{0, 255, 13, 0, 255, 13});
  CHECK(batch.targets == std::vector<Token>{255, 13, 10, 255, 13, 10});
}

TEST_CASE("a run's sequences do not depend on the size of its micro-batches") {
  const Corpus corpus = Corpus::from_project();
  std::vector<Token> halves = corpus.batch(4, 2, 16, 5).inputs;
  for (const Token token : corpus.batch(6, 2, 16, 5).inputs) halves.push_back(token);
  CHECK(halves == corpus.batch(4, 4, 16, 5).inputs);
  CHECK(halves != corpus.batch(4, 4, 16, 6).inputs);
  CHECK(halves != corpus.batch(8, 4, 16, 5).inputs);
}

TEST_CASE("flags and sizes that do not fit together are refused") {
  CHECK_HAS(refusal({.heads = 3}), "the width, 128, must be a multiple of the number of heads, 3");
  CHECK_HAS(refusal({}, zerort::Config().set("tensor_parallel.autotp_size", "3")),
            "tensor_parallel.autotp_size is 3; it must divide the number of heads, 4");
  CHECK_HAS(refusal({.run = {.tokens = "b"}, .data = "a"}), "--data and --tokens");
  CHECK_HAS(refusal({.run = {.tokens = "b"}}), "--tokens needs --model");
  CHECK_HAS(refusal({.run = {.model = "m"}, .layers = 2}), "leave out --layers");
}

TEST_CASE("an export that cannot be written is refused before training") {
  const Scratch scratch;
  write_file(scratch / "file", "");
  CHECK_HAS(refusal({.run = {.export_folder = scratch / "file/model"}}), "cannot export to");
}

TEST_CASE("an export replaces an earlier export, and none of the user's files") {
  const Scratch scratch;
  Options options = small_model();
  options.run.steps = 1;
  options.run.export_folder = scratch.path();
  const char* name = GENERATE("config.json", "model.safetensors", "vocab.json");
  write_file(scratch / name, "the user's");
  CHECK_HAS(refusal(options), std::string("that would replace its ") + name);
  CHECK(read_file(scratch / name) == "the user's");

  std::filesystem::rename(scratch / name, scratch / "notes");
  run(1, {}, options);
  CHECK(refusal(options) == "(no error)");
  CHECK(read_file(scratch / "notes") == "the user's");
}

TEST_CASE("metrics replace an earlier run's, and nothing else") {
  const Scratch scratch;
  const Options options{.run = {.metrics = scratch / "file"}};
  for (const char* theirs : {"To be, or not to be", "{\"step\": 1, \"accuracy\": 0.5}\n"}) {
    write_file(options.run.metrics, theirs);
    CHECK_HAS(refusal(options), "holds something other than a run's metrics");
  }
  write_file(options.run.metrics, run(1, {}).metrics + R"({"step": 6, "l)");
  CHECK(refusal(options) == "(no error)");
}

TEST_CASE("a run that resumes with another micro-batch size goes on where it was in the data") {
  const Scratch scratch;
  const auto config = [](const char* size) {
    return zerort::Config::parse(R"({"train_batch_size": 4, "optimizer": {"type": "SGD"}})")
        .set("optimizer.params.lr", "0.1")
        .set("train_micro_batch_size_per_gpu", size);
  };
  Options options = small_model();
  const std::vector<double> unbroken = run(1, config("2"), options).column("loss");
  options.run.checkpoints = scratch.path();
  options.run.steps = 3;
  run(1, config("2"), options);
  options.run.steps = 5;
  const std::vector<double> resumed = run(1, config("4"), options).column("loss");
  REQUIRE(resumed.size() == 2);
  CHECK(resumed[0] == Approx(unbroken[3]).epsilon(1e-5));
  CHECK(resumed[1] == Approx(unbroken[4]).epsilon(1e-5));
}

}  // namespace gpt::test
