#include "tests/optimizer/trial.hpp"
#include "tests/support/check.hpp"
#include "tests/support/scratch.hpp"

namespace zerort::test {
namespace {

constexpr double kTolerance = 5e-5;

std::vector<TrialTensor> assorted_tensors() {
  return {{.name = "tok_Embeddings", .shape = {40, 9}, .left_to_adam = true},
          {.name = "wide", .shape = {12, 100}},
          {.name = "bias", .shape = {7}, .magnitude = 0, .left_to_adam = true},
          {.name = "tall", .shape = {70, 11}, .group = {.lr_scale = 0.5, .weight_decay = 0}},
          {.name = "empty", .shape = {0, 4}, .left_to_adam = true},
          {.name = "expert", .shape = {6, 50}, .local = true},
          {.name = "square", .shape = {8, 8}, .magnitude = 1e-3},
          {.name = "sometimes", .shape = {9, 60}, .skips = true},
          {.name = "row", .shape = {1, 300}},
          {.name = "filters", .shape = {6, 4, 3, 2}},
          {.name = "position_embedding", .shape = {4, 3, 5}, .left_to_adam = true},
          {.name = "lm_head", .shape = {30, 9}, .left_to_adam = true}};
}

Trial trial_of(const std::string& type) {
  Trial trial{{type, 0.05, 0.1}, R"({"lr": 0.05, "weight_decay": 0.1})", assorted_tensors()};
  trial.adam_lr = 0.05;
  if (type == "Adagrad") trial.recipe.eps = 1e-10;
  return trial;
}

void check_follows_reference(const Trial& trial, int ranks, int stage, int tensor_ranks = 1) {
  CAPTURE(trial.recipe.type, trial.params, ranks, stage);
  CHECK(trial.error_of(trial.run(ranks, stage, tensor_ranks), trial.expected()) < kTolerance);
}

}  // namespace

// The gradients' sums are exact here, so even stages 0 and 1 must agree to the bit.
TEST_CASE("each rule follows float64, with the same bits on any ranks and at any stage") {
  const Trial trial = trial_of(GENERATE("Adagrad", "Lion", "Lamb", "Muon"));
  const Masters alone = trial.run(1, 0);
  CAPTURE(trial.recipe.type);
  CHECK(trial.error_of(alone, trial.expected()) < kTolerance);
  for (int ranks = 1; ranks <= 4; ++ranks) {
    for (int stage = 0; stage <= 3; ++stage) {
      CAPTURE(ranks, stage);
      CHECK((trial.run(ranks, stage) == alone));
    }
  }
}

TEST_CASE("with compact state each rule stays near float64, with the same bits on any ranks") {
  Trial trial = trial_of(GENERATE("AdamW", "Adagrad", "Lion", "Lamb", "Muon"));
  CAPTURE(trial.recipe.type);
  trial.keys["zerort.state"] = "compact";
  const Masters alone = trial.run(1, 0);
  // Where Lion's momentum and gradient nearly cancel, any rounding can turn a whole step round.
  CHECK(trial.error_of(alone, trial.expected()) < (trial.recipe.type == "Lion" ? 0.15 : 0.03));
  for (const auto& [ranks, stage] : {std::pair(2, 1), {3, 2}, {4, 3}})
    CHECK((trial.run(ranks, stage) == alone));

  const Scratch scratch;
  trial.checkpoints = scratch.path();
  std::erase_if(trial.tensors, [](const TrialTensor& tensor) { return tensor.local; });
  trial.stop_after = 2;
  trial.run(3, 3);
  trial.stop_after = Trial::kSteps;
  const Masters resumed = trial.run(2, 2);
  trial.checkpoints.clear();
  CHECK((resumed == trial.run(1, 0)));
}

TEST_CASE("each rule gives the same bits when its work is queued on a stream") {
  Trial trial = trial_of(GENERATE("Lamb", "Muon"));
  const Masters direct = trial.run(2, 2);
  trial.keys["zero_optimization.overlap_comm"] = "true";
  CHECK((trial.run(3, 1) == direct));
  CHECK((trial.run(3, 3) == direct));
}

TEST_CASE("each rule resumes on other ranks and at another stage, with the same bits") {
  Trial trial = trial_of(GENERATE("Adagrad", "Lion", "Lamb", "Muon"));
  std::erase_if(trial.tensors, [](const TrialTensor& tensor) { return tensor.local; });
  trial.later_lr = 0.02;
  const Masters unbroken = trial.run(2, 2);

  const Scratch scratch;
  trial.checkpoints = scratch / "checkpoints";
  trial.stop_after = 2;
  CHECK((trial.run(4, 3) != unbroken));
  trial.stop_after = Trial::kSteps;
  CHECK((trial.run(3, 1) == unbroken));
}

TEST_CASE("Muon refuses a stack of matrices by name") {
  Trial trial = trial_of("Muon");
  trial.tensors.push_back({.name = "stack", .shape = {4, 3, 5}, .local = GENERATE(false, true)});
  CHECK_HAS(error_of<InputError>([&] { trial.run(2, 2); }), "'stack' has 3 dimensions");
}

TEST_CASE("Lamb and Muon treat the slices of a tensor-sharded parameter as one tensor") {
  Trial trial = trial_of(GENERATE("Lamb", "Muon"));
  trial.tensors = {{.name = "tall by rows", .shape = {60, 10}, .split = 0},
                   {.name = "wide by columns", .shape = {10, 60}, .split = 1},
                   {.name = "replicated", .shape = {9, 40}},
                   {.name = "wide by rows", .shape = {12, 30}, .split = 0},
                   {.name = "tall by columns", .shape = {30, 12}, .split = 1},
                   {.name = "filters", .shape = {5, 6, 3, 2}, .split = 1},
                   {.name = "bias", .shape = {600}, .split = 0, .left_to_adam = true}};
  check_follows_reference(trial, 1, 2, 1);
  check_follows_reference(trial, 2, 0, 2);
  check_follows_reference(trial, 3, 1, 3);
  check_follows_reference(trial, 4, 3, 2);
  CHECK((trial.run(4, 2, 2) == trial.run(2, 2, 2)));
}

TEST_CASE("each rule honours its options") {
  const std::vector<TrialTensor> tensors = assorted_tensors();
  check_follows_reference(
      {{.type = "Adagrad", .lr = 0.2, .eps = 0.5}, R"({"lr": 0.2, "eps": 0.5})", tensors}, 2, 2);
  check_follows_reference({{.type = "Lion", .lr = 0.02, .beta1 = 0.61, .beta2 = 0.83},
                           R"({"lr": 0.02, "betas": [0.61, 0.83]})",
                           tensors},
                          2, 2);
  check_follows_reference(
      {{"Lamb", 0.02, 0, 0.7, 0.8, 1e-2, 0, 0.3, 0.5, false},
       R"({"lr": 0.02, "betas": [0.7, 0.8], "eps": 1e-2, "min_coeff": 0.3, "max_coeff": 0.5,
           "bias_correction": false})",
       tensors},
      2, 2);
  check_follows_reference({.recipe = {.type = "Muon", .lr = 0.1, .momentum = 0.5},
                           .params = R"({"muon_lr": 0.1, "adam_lr": 0.03, "momentum": 0.5})",
                           .tensors = tensors,
                           .adam_lr = 0.03},
                          2, 2);
}

TEST_CASE("Muon's two rates each follow the schedule, and keep their ratio to the loop's rate") {
  Trial trial{.recipe = {"Muon", 0.2},
              .params = R"({"muon_lr": 0.2, "adam_lr": 0.05})",
              .tensors = assorted_tensors(),
              .adam_lr = 0.05};
  trial.keys["scheduler"] =
      R"({"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_type": "linear"}})";
  trial.schedule = {0, 0, 0.25, 0.5};
  check_follows_reference(trial, 2, 2);
  trial.later_lr = 0.08;
  check_follows_reference(trial, 2, 2);
}

TEST_CASE("a rate from the loop takes the place of the config's under every rule") {
  Trial trial = trial_of(GENERATE("Adagrad", "Lion", "Lamb"));
  trial.later_lr = 0.02;
  check_follows_reference(trial, 2, 3);
}

}  // namespace zerort::test
