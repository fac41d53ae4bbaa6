// What goes wrong is an error on every rank, and loses nothing.
#include "tests/checkpoint/on_ranks.hpp"

using namespace zerort;
using namespace zerort::test;

namespace {

/// The error from loading, which must be the same on both ranks and leave the job as it was.
std::string refusal_of(const Scratch& scratch, const Config& config, SampleOptions options = {}) {
  options.seed = 1;
  return on_all_ranks(2, [&](World& world) {
    SampleJob job(world, config, options);
    job.step();
    const Snapshot before = job.snapshot();
    const std::string error =
        error_of<InputError>([&] { load_checkpoint(job.engine(), scratch.path()); });
    const bool unchanged = job.snapshot() == before;
    job.step();
    return unchanged ? error : "the state changed";
  });
}

}  // namespace

TEST_CASE("a damaged checkpoint is refused before any state changes") {
  const Scratch scratch;
  save_sample(scratch.path(), 3, sample_config(2), 2);
  const auto file = scratch / "step-00000002/rank-00002.safetensors";
  std::string contents = contents_of(file);
  std::string cause;
  SECTION("truncated") {
    set_contents(file, contents.substr(0, contents.size() - 1));
    cause = "truncated";
  }
  SECTION("altered near its end, which is read last") {
    contents[contents.size() - 1000] ^= 1;
    set_contents(file, contents);
    cause = "does not match its checksum";
  }
  SECTION("missing") {
    std::filesystem::remove(file);
    cause = "No such file";
  }
  const std::string error = refusal_of(scratch, sample_config(3));
  CHECK_HAS(error, file.string());
  CHECK_HAS(error, cause);
}

TEST_CASE("a checkpoint of another model or optimizer is refused before any state changes") {
  const auto with = [](const ParameterOptions& options) {
    return SampleOptions{
        .extend = [=](Model& model) { model.add_unit("more").add("more", {2}, options); }};
  };
  const Scratch plain, extended;
  save_sample(plain.path(), 2, sample_config(2), 1);
  save_sample(extended.path(), 2, sample_config(2), 1, with({.frozen = true}));

  CHECK_HAS(refusal_of(plain, sample_config(2), {.rows = 31}),
            "manifest.json: embedding has the shape [30, 41], but the model's has [31, 41]");
  CHECK_HAS(refusal_of(plain, sample_config(2), with({})), "it lacks the model's more");
  CHECK_HAS(refusal_of(extended, sample_config(2)), "it has more, which the model lacks");
  CHECK_HAS(refusal_of(plain, sample_config(2).set("optimizer.type", "SGD"), {.adam = false}),
            "the state of adam, but the optimizer is sgd");
  CHECK_HAS(refusal_of(Scratch(), sample_config(2)), "no complete checkpoint");
}

TEST_CASE("a save within a step is refused, and the step goes on") {
  const Scratch scratch;
  const auto [errors, resumed] = on_all_ranks(2, [&](World& world) {
    SampleJob job(world, sample_config(2));
    Checkpoints checkpoints(job.engine(), scratch.path());
    std::vector<std::string> seen;
    job.micro_batch();
    seen.push_back(error_of<InputError>([&] { checkpoints.save(); }));
    job.engine().step();
    seen.push_back(error_of<InputError>([&] { checkpoints.save(); }));
    seen.push_back(error_of<InputError>([&] { checkpoints.save_in_background(); }));
    job.step();
    return std::pair(seen, job.snapshot());
  });
  for (const std::string& error : errors) CHECK_HAS(error, "in the middle of a step");
  CHECK(names_in(scratch.path()).empty());
  CHECK(differences(resumed, save_sample(scratch.path(), 1, sample_config(2), 1)) == "");
}

TEST_CASE("a failed background save is a warning to the next save, which goes ahead") {
  const bool background = GENERATE(false, true);
  const Scratch scratch;
  // No save of step 1 can succeed: a dangling link has its name.
  std::filesystem::create_symlink("nowhere", scratch / "step-00000001");
  const auto logs = on_each_rank(2, [&](World& world) {
    std::string logged;
    SampleOptions options;
    options.engine.log = [&](LogLevel level, std::string_view text) {
      if (level == LogLevel::warning) logged += text;
    };
    SampleJob job(world, sample_config(2), options);
    Checkpoints checkpoints(job.engine(), scratch.path());
    job.train_to(1);
    checkpoints.save_in_background();
    job.train_to(2);
    background ? checkpoints.save_in_background() : checkpoints.save();
    checkpoints.wait();
    return std::string(logged);
  });
  CHECK_HAS(logs[0], "an earlier background save failed");
  CHECK_HAS(logs[0], "step-00000001");
  CHECK(std::filesystem::exists(scratch / "step-00000002/manifest.json"));
}

TEST_CASE("a write error on one rank fails the save on all, and the last checkpoint stays whole") {
  const bool background = GENERATE(false, true);
  const Scratch scratch;
  const auto seen = on_all_ranks(2, [&](World& world) {
    SampleJob job(world, sample_config(2));
    Checkpoints checkpoints(job.engine(), scratch.path(), 1);
    const auto save = [&](const ProgramState& state) {
      background ? checkpoints.save_in_background(state) : checkpoints.save(state);
      checkpoints.wait();
    };
    const ProgramState large{.rank_bytes = std::string(world.rank() == 1 ? 200'000 : 0, 'x')};
    job.train_to(1);
    save(large);
    job.train_to(2);

    std::optional<Limit> limit;
    if (world.rank() == 0) limit.emplace(RLIMIT_FSIZE, 100'000);
    const std::string error = error_of([&] { save(large); });
    limit.reset();
    world.barrier();
    std::vector<std::string> facts = names_in(scratch.path());
    facts.push_back(checkpoints.resume()->path.filename());
    job.train_to(2);
    save(large);
    facts.push_back(names_in(scratch.path()).at(0));
    return std::pair(error, facts);
  });
  CHECK_HAS(seen.first, "rank 1: cannot write ");
  CHECK_HAS(seen.first, "rank-00001.safetensors: File too large");
  CHECK_HAS(seen.first, "(ulimit -f) is 100000 bytes");
  CHECK(seen.second == std::vector<std::string>{"step-00000001", "step-00000001", "step-00000002"});
}

TEST_CASE("a write error fails an export on all ranks, and leaves no file") {
  const Scratch scratch;
  const std::string error = on_all_ranks(2, [&](World& world) {
    SampleJob job(world, sample_config(3));
    export_weights(job.engine(), scratch / "whole");
    std::optional<Limit> limit;
    if (world.rank() == 0) limit.emplace(RLIMIT_FSIZE, 5000);
    return error_of([&] { export_weights(job.engine(), scratch / "cut"); });
  });
  CHECK_HAS(error, "File too large");
  CHECK_HAS(error, "(ulimit -f) is 5000 bytes");
  CHECK(names_in(scratch.path()) == std::vector<std::string>{"whole"});
}

TEST_CASE("a directory that cannot take checkpoints is refused at once") {
  const Scratch scratch;
  save_sample(scratch.path(), 1, sample_config(2), 0);
  set_contents(scratch / "file", "");
  const auto errors = on_all_ranks(2, [&](World& world) {
    SampleJob job(world, sample_config(2));
    const auto open = [&](const std::filesystem::path& directory, int keep_last = 0) {
      return error_of<InputError>([&] { Checkpoints(job.engine(), directory, keep_last); });
    };
    return std::vector{open(scratch / "file/below"), open(scratch / "step-00000000"),
                       open(scratch / std::to_string(world.rank())), open(scratch.path(), -1)};
  });
  CHECK_HAS(errors[0], "cannot create the directory");
  CHECK_HAS(errors[1], "is itself a checkpoint");
  CHECK_HAS(errors[2], "checkpoint directories differ");
  CHECK_HAS(errors[3], "keep_last is -1");
}

TEST_CASE("a name that no file could hold is refused before any training") {
  const Scratch scratch;
  const std::string error = on_all_ranks(2, [&](World& world) {
    SampleJob job(world, sample_config(2),
                  {.extend = [](Model& model) { model.add_unit("more").add("\xFF", {2}); }});
    return error_of<InputError>([&] { Checkpoints(job.engine(), scratch.path()); });
  });
  CHECK_HAS(error, "is not UTF-8");
}
