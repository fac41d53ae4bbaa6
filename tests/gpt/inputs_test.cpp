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
  std::vector<Token> halves = corpus.batch(2, 2, 16, 5).inputs;
  for (const Token token : corpus.batch(3, 2, 16, 5).inputs) halves.push_back(token);
  CHECK(halves == corpus.batch(1, 4, 16, 5).inputs);
  CHECK(halves != corpus.batch(1, 4, 16, 6).inputs);
  CHECK(halves != corpus.batch(2, 4, 16, 5).inputs);
}

TEST_CASE("flags and sizes that do not fit together are refused") {
  CHECK_HAS(refusal({.heads = 3}), "the width, 128, must be a multiple of the number of heads, 3");
  CHECK_HAS(refusal({}, zerort::Config().set("tensor_parallel.autotp_size", "3")),
            "tensor_parallel.autotp_size is 3; it must divide the number of heads, 4");
  CHECK_HAS(refusal({.data = "a", .tokens = "b"}), "--data and --tokens");
  CHECK_HAS(refusal({.tokens = "b"}), "--tokens needs --model");
  CHECK_HAS(refusal({.model = "m", .layers = 2}), "leave out --layers");
}

TEST_CASE("an export that cannot be written is refused before training") {
  const Scratch scratch;
  write_file(scratch / "file", "");
  CHECK_HAS(refusal({.export_folder = scratch / "file/model"}), "cannot export to");
}

}  // namespace gpt::test
