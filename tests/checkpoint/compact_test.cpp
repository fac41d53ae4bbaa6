// Checkpoints of compact state, and moving between the two kinds of state.
#include "tests/checkpoint/on_ranks.hpp"

namespace zerort::test {
namespace {

Config compact_config(int stage, const char* bucket = "1000") {
  return sample_config(stage, bucket).set("zerort.state", "compact");
}

Snapshot after_loading(const std::filesystem::path& path, int ranks, const Config& config,
                       std::int64_t steps, std::int64_t rows = 30) {
  return on_all_ranks(ranks, [&](World& world) {
    SampleJob job(world, config, {.rows = rows, .seed = 1});
    load_checkpoint(job.engine(), path);
    job.train_to(steps);
    return job.snapshot();
  });
}

Snapshot trained_alone(const Config& config, std::int64_t steps, std::int64_t rows = 30) {
  return on_all_ranks(1, [&](World& world) {
    SampleJob job(world, config, {.rows = rows});
    job.train_to(steps);
    return job.snapshot();
  });
}

}  // namespace

TEST_CASE("a compact job resumes to its own bits on other ranks, stages and buckets") {
  const Scratch scratch;
  const bool background = GENERATE(false, true);
  on_all_ranks(3, [&](World& world) {
    SampleJob job(world, compact_config(3));
    job.train_to(3);
    Checkpoints checkpoints(job.engine(), scratch.path());
    background ? checkpoints.save_in_background() : checkpoints.save();
    job.train_to(4);
    checkpoints.wait();
    return 0;
  });
  const Snapshot expected = trained_alone(compact_config(2), 6);
  CHECK(differences(after_loading(scratch.path(), 2, compact_config(2, "300"), 6), expected) == "");
  CHECK(differences(after_loading(scratch.path(), 4, compact_config(3, "5000"), 6), expected) ==
        "");
}

TEST_CASE("a compact checkpoint is version 2 and small, and a full one stays version 1") {
  const Scratch compact, full;
  save_sample(compact.path(), 2, compact_config(2, "1e6"), 1, {.rows = 3000});
  save_sample(full.path(), 2, sample_config(2, "1e6"), 1, {.rows = 3000});
  CHECK_HAS(command({"info", compact.path()}).out, "version 2, with compact state");
  CHECK_HAS(command({"info", full.path()}).out, "version 1\n");
  CHECK_HAS(command({"verify", compact.path()}).out, "is sound");
  const auto size = [](const Scratch& scratch) {
    return static_cast<double>(file_size(scratch / "step-00000001/rank-00000.safetensors"));
  };
  CHECK(size(compact) / size(full) == Approx(5.0625 / 12).margin(0.01));
}

TEST_CASE("a full engine loads a compact checkpoint exactly") {
  const Scratch scratch;
  const Snapshot saved = save_sample(scratch.path(), 2, compact_config(2), 3);
  CHECK(differences(after_loading(scratch.path(), 3, sample_config(3, "300"), 3), saved) == "");
}

TEST_CASE("a compact engine loads a full checkpoint's weights exactly, and its state nearly") {
  const Scratch scratch;
  const Snapshot saved = save_sample(scratch.path(), 2, sample_config(2), 3);
  const Snapshot loaded = after_loading(scratch.path(), 3, compact_config(3), 3);
  for (const auto& [name, values] : saved) {
    double errors = 0;
    double squares = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      errors += std::pow(loaded.at(name)[i] - values[i], 2);
      squares += std::pow(values[i], 2);
    }
    const bool moment = name.starts_with("m/") || name.starts_with("v/");
    const double allowed = moment ? 0.03 : name.starts_with("master/") ? 0x1p-16 : 0;
    CAPTURE(name);
    CHECK(std::sqrt(errors) <= allowed * std::sqrt(squares));
  }
}

TEST_CASE("a compact checkpoint exports the weights that its engine had") {
  const Scratch scratch, out;
  const Snapshot saved = save_sample(scratch.path(), 2, compact_config(3), 3, {.rows = 300});
  for (const auto& [type, prefix] : {std::pair("bf16", ""), {"fp32", "master/"}}) {
    command({"export", scratch.path(), out / type, "--dtype", type});
    std::vector<float> values(saved.at("embedding").size());
    SafetensorsReader(out / type).read("embedding", values);
    CHECK((values == saved.at(prefix + std::string("embedding"))));
  }
}

TEST_CASE("the checkpoint of format version 2 still opens") {
  // It was saved once, after 3 steps on 2 ranks. Never make it anew.
  const auto fixture = std::filesystem::path(ZERORT_SOURCE_DIR) / "tests/data/checkpoint-v2";
  CHECK(differences(after_loading(fixture, 3, compact_config(3), 5, 8),
                    trained_alone(compact_config(2), 5, 8)) == "");
}

}  // namespace zerort::test
