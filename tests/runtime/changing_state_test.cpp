// Freezing, groups, counts and state of the caller's own, against float64 models of the same steps.
#include <cmath>
#include <stdexcept>

#include "runtime/runtime.hpp"
#include "tests/runtime/rig.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/simulated_gpu.hpp"

namespace zerort::test {
namespace {

const Keys::value_type kCompactState{"zerort.state", "compact"};

/// torch.optim.Adam on one number.
struct ScalarAdam {
  void update(double gradient) {
    ++count;
    m = beta1 * m + (1 - beta1) * gradient;
    v = beta2 * v + (1 - beta2) * gradient * gradient;
    weight -= lr * m / (1 - std::pow(beta1, count)) /
              (std::sqrt(v / (1 - std::pow(beta2, count))) + epsilon);
  }

  double weight = 1;
  double lr = 0.1, beta1 = 0.9, beta2 = 0.999, epsilon = 1e-8;
  double m = 0, v = 0;
  int count = 0;
};

/// Two share a bucket, and the last starts frozen.
std::vector<Tensor> four_tensors(DType type = DType::bf16) {
  const ParameterOptions ones{.init = filled_with(1), .type = type};
  ParameterOptions frozen = ones;
  frozen.frozen = true;
  return {{"a", {3000}, "first", ones},
          {"b", {700}, "first", ones},
          {"c", {1500}, "second", ones},
          {"d", {900}, "second", frozen}};
}

void step_with(Rig& rig, const std::vector<std::size_t>& tensors, float gradient) {
  for (const std::size_t tensor : tensors) rig.give(tensor, gradient);
  rig.engine.step();
}

std::int64_t state_bytes(const Engine& engine) {
  return bytes_under(engine.memory(), "moments") +
         bytes_under(engine.memory(), "offloaded moments") +
         bytes_under(engine.memory(), "moments on disk");
}

/// Runs `work(i)` for each element, as a caller's kernel would.
template <class Work>
void for_elements(Engine& engine, const OwnPiece& piece, Work work) {
  const auto all = [=, count = piece.master.elements()] {
    for (std::int64_t i = 0; i < count; ++i) work(i);
  };
  if (piece.master.device() == DeviceKind::cpu) return all();
  static_cast<SimulatedGpu&>(Runtime::of(engine).device()).launch(piece.stream, all);
}

float* floats_in(const ConstView& view) {
  return static_cast<float*>(const_cast<void*>(view.address()));
}

PieceVisitor moving_average(Engine& engine) {
  return [&](const OwnPiece& piece) {
    for_elements(engine, piece,
                 [master = floats_in(piece.master), average = floats_in(piece.state[0]),
                  share = piece.updates == 1 ? 1.0F : 0.001F](std::int64_t i) {
                   average[i] += share * (master[i] - average[i]);
                 });
  };
}

void swap_in_state(Engine& engine) {
  engine.edit_pieces([&](const OwnPiece& piece) {
    for_elements(engine, piece,
                 [master = floats_in(piece.new_master.value()), state = floats_in(piece.state[0])](
                     std::int64_t i) { std::swap(master[i], state[i]); });
  });
}

}  // namespace

TEST_CASE("freezing and unfreezing leave the step and the other parameters as they are") {
  const int stage = GENERATE(0, 1, 2, 3);
  const auto [type, key] = GENERATE(
      table<DType, Keys::value_type>({{DType::bf16, kOverlap},
                                      {DType::f16, bucket(1024)},
                                      {DType::f32, {"zerort.reduction.algorithm", "native"}}}));
  CAPTURE(stage, name_of(type));
  struct Seen {
    std::vector<Floats> masters, weights;
    std::vector<std::int64_t> bytes, updates;
    std::int64_t steps;
  };
  const Seen seen = on_ranks(2, [&, type = type, key = key](World& world) {
    Rig rig(world, config_for(stage, 2, {kAdam, key}), four_tensors(type));
    Seen own;
    step_with(rig, {0, 1, 2}, 1);
    own.bytes.push_back(state_bytes(rig.engine));
    rig.engine.freeze({rig.parameters[0]});
    own.bytes.push_back(state_bytes(rig.engine));
    step_with(rig, {1, 2}, -3);
    own.weights.push_back(rig.weights(0));
    rig.engine.unfreeze({rig.parameters[0], rig.parameters[3]});
    own.bytes.push_back(state_bytes(rig.engine));
    step_with(rig, {0, 1, 2, 3}, 2);
    for (std::size_t i = 0; i < 4; ++i) {
      own.masters.push_back(rig.read(i));
      own.updates.push_back(rig.engine.updates(rig.parameters[i]));
    }
    own.weights.push_back(rig.weights(3));
    own.steps = rig.engine.progress().steps;
    return own;
  })[0];

  ScalarAdam always;
  for (const double gradient : {1, -3, 2}) always.update(gradient);
  const double rounded = type == DType::bf16  ? float(BFloat16(0.9F))
                         : type == DType::f16 ? float(Float16(0.9F))
                                              : 0.9;
  CHECK(farthest_from(seen.weights[0], rounded) < 1e-6);
  CHECK(farthest_from(seen.masters[0], rounded - 0.1) < 1e-6);
  CHECK(farthest_from(seen.masters[1], always.weight) < 1e-6);
  CHECK(farthest_from(seen.masters[2], always.weight) < 1e-6);
  CHECK(farthest_from(seen.masters[3], 0.9) < 1e-6);
  CHECK(farthest_from(seen.weights[1], rounded) < 1e-6);
  CHECK(seen.updates == std::vector<std::int64_t>{1, 3, 3, 1});
  CHECK(seen.steps == 3);
  CHECK(seen.bytes[1] < 0.6 * seen.bytes[0]);
  CHECK(seen.bytes[2] > seen.bytes[0]);
}

TEST_CASE("freezing one parameter changes no bit of another, under any rule or kind of state") {
  const Keys::value_type optimizer{
      "optimizer", GENERATE(R"({"type": "Muon"})", R"({"type": "Lamb"})", R"({"type": "AdamW"})")};
  const Keys::value_type kind{"zerort.state", GENERATE("full", "compact")};
  const auto trained = [&](bool freezes) {
    return on_ranks(2, [&](World& world) {
      const ParameterOptions ones{.init = filled_with(1)};
      Rig rig(world, config_for(3, 2, {optimizer, kind}),
              {{"a", {40, 30}, "unit", ones}, {"b", {30, 30}, "unit", ones}});
      Floats gradient(900);
      for (int step = 0; step < 3; ++step) {
        if (freezes && step == 1) rig.engine.freeze({rig.parameters[0]});
        for (std::size_t i = 0; i < gradient.size(); ++i)
          gradient[i] = std::sin(static_cast<float>(i * i + step));
        rig.give(1, gradient);
        rig.engine.step();
      }
      return rig.read(1);
    })[0];
  };
  CHECK(same_bits(trained(true), trained(false)));
}

TEST_CASE("a change that is refused is named on every rank, and training goes on") {
  using Change = void (*)(Rig&, int rank);
  const auto [cause, change] = GENERATE(table<std::string, Change>({
      {"rank 0 has 'a', rank 1 has 'b'",
       [](Rig& rig, int rank) { rig.engine.freeze({rig.parameters[rank]}); }},
      {"this Parameter is empty",
       [](Rig& rig, int rank) {
         rig.engine.freeze({rank == 0 ? rig.parameters[0] : Parameter()});
       }},
      {"'stack' has 3 dimensions", [](Rig& rig, int) { rig.engine.unfreeze({rig.parameters[2]}); }},
      {"of zerort.host_memory", [](Rig& rig, int) { rig.engine.unfreeze({rig.parameters[3]}); }},
      {"skipped_steps is 5",
       [](Rig& rig, int) { rig.engine.set_progress({.steps = 4, .skipped_steps = 5}); }},
      {"a state needs a name", [](Rig& rig, int) { rig.engine.add_state(""); }},
      {"is not UTF-8", [](Rig& rig, int) { rig.engine.add_state("\xff"); }},
  }));
  if (cause == "of zerort.host_memory" && test_device() == "simulated")
    return;  // It is not on the host.
  const Config config = config_for(2, 2,
                                   {{"optimizer", R"({"type": "Muon", "params": {"lr": 0.1}})"},
                                    {"zerort.host_memory", "8MiB"}});
  const ParameterOptions frozen{.frozen = true};
  for (const auto& [error, masters] : on_ranks(2, [&, change = change](World& world) {
         Rig rig(world, config,
                 {{"a", {600}},
                  {"b", {600}},
                  {"stack", {2, 8, 8}, "unit", frozen},
                  {"large", {1 << 20}, "unit", frozen}});
         step_with(rig, {0}, 1);
         std::string own = error_of([&] { change(rig, world.rank()); });
         step_with(rig, {0}, 1);
         return std::pair(own, rig.read(0));
       })) {
    CHECK_HAS(error, cause);
    CHECK(farthest_from(masters, -0.2) < 1e-6);
  }
}

TEST_CASE("freezing does not move a rank-local parameter's weights") {
  const Keys fp16{{"bf16.enabled", "false"}, {"fp16.enabled", "true"}};
  for (const auto& [earlier, later] : on_ranks(2, [&](World& world) {
         Rig rig(world, config_for(3, 2, fp16),
                 {{"a", {3000}}, {"own", {300}, "unit", {.placement = Placement::rank_local}}});
         const void* before = rig.engine.weights(rig.parameters[1]).address();
         rig.engine.freeze({rig.parameters[0]});
         return std::pair(before, rig.engine.weights(rig.parameters[1]).address());
       })) {
    CHECK(later == earlier);
  }
}

TEST_CASE("a freeze that runs out of memory at any point has changed nothing", "[cpu]") {
  ScalarAdam expected;
  for (const double gradient : {1, -3}) expected.update(gradient);
  int refusals = 0;
  for (;; ++refusals) {
    int allowed = -1;
    const auto allocate = [&](std::size_t bytes) {
      if (allowed-- == 0) throw MemoryError("no more");
      return std::shared_ptr<void>(std::aligned_alloc(256, (bytes + 255) / 256 * 256), std::free);
    };
    Rig rig(World::from_environment(), config_for(2, 1, {kAdam}), four_tensors(),
            {.allocate = allocate});
    step_with(rig, {0}, 1);
    allowed = refusals;
    error_of<MemoryError>([&] { rig.engine.freeze({rig.parameters[0]}); });
    if (rig.engine.frozen(rig.parameters[0])) break;
    step_with(rig, {0}, -3);
    CHECK(farthest_from(rig.read(0), expected.weight) < 1e-6);
  }
  CHECK(refusals >= 4);  // Masters, two moments and the sums.
}

TEST_CASE("a freeze is refused if the old state and the new do not fit together", "[cpu]") {
  // 16.125 bytes an element, and 10.125 more while they move.
  Rig rig(World::from_environment(), config_for(2, 1, {kAdam, {"zerort.host_memory", "24MiB"}}),
          {{"large", {1 << 20}}, {"small", {600}}});
  CHECK_HAS(error_of<MemoryError>([&] { rig.engine.freeze({rig.parameters[1]}); }),
            "moving the state takes");
  CHECK(!rig.engine.frozen(rig.parameters[1]));
}

TEST_CASE("an edit that throws on one rank leaves all copies of a piece alike") {
  const Keys keys = GENERATE(Keys{}, Keys{{"tensor_parallel.autotp_size", "2"}});
  const int stage = keys.empty() ? 0 : 2;
  const auto seen = on_ranks(4, [&](World& world) {
    Rig rig(world, config_for(stage, 4, keys), {{"one block", {200}}});
    rig.engine.add_state("copy");
    const std::string error = error_of([&] {
      rig.engine.edit_pieces([&](const OwnPiece& piece) {
        if (world.rank() == 1) throw std::runtime_error("no edit today");
        for_elements(rig.engine, piece,
                     [master = floats_in(piece.new_master.value()),
                      state = floats_in(piece.state[0])](std::int64_t i) {
                       master[i] = 2;
                       state[i] = 3;
                     });
      });
    });
    const Floats edited = rig.weights(0);
    swap_in_state(rig.engine);
    return std::tuple(error, edited, rig.weights(0));
  });
  for (const auto& [error, masters, states] : seen) {
    CHECK(error == "rank 1: no edit today");
    CHECK((farthest_from(masters, 2) == 0 && farthest_from(states, 3) == 0));
  }
}

TEST_CASE("nothing is frozen in the middle of a step") {
  for (const std::string& error : on_ranks(2, [](World& world) {
         Rig rig(world, config_for(2, 4), four_tensors());
         step_with(rig, {0}, 1);
         return error_of<InputError>([&] { rig.engine.freeze({rig.parameters[0]}); });
       })) {
    CHECK_HAS(error, "freeze() came in the middle of a step");
  }
}

TEST_CASE("a group has its own rate, betas and epsilon, which the loop can change") {
  const auto masters = on_ranks(2, [stage = GENERATE(0, 3)](World& world) {
    Rig rig(world, config_for(stage, 2, {kAdam}), four_tensors());
    GroupSettings own{.lr = 0.3, .beta1 = 0.5, .beta2 = 0.6, .epsilon = 0.25};
    rig.engine.set_group({rig.parameters[0], rig.parameters[2]}, own);
    step_with(rig, {0, 1, 2}, 1);
    own.lr = 0.05;
    rig.engine.set_group({rig.parameters[0]}, own);
    step_with(rig, {0, 1, 2}, -3);
    return std::vector{rig.read(0), rig.read(1), rig.read(2)};
  })[1];
  ScalarAdam plain;
  ScalarAdam kept{.lr = 0.3, .beta1 = 0.5, .beta2 = 0.6, .epsilon = 0.25};
  plain.update(1);
  kept.update(1);
  ScalarAdam changed = kept;
  changed.lr = 0.05;
  for (ScalarAdam* each : {&plain, &kept, &changed}) each->update(-3);
  CHECK(farthest_from(masters[0], changed.weight) < 1e-6);
  CHECK(farthest_from(masters[1], plain.weight) < 1e-6);
  CHECK(farthest_from(masters[2], kept.weight) < 1e-6);
}

TEST_CASE("a group's setting that is wrong, of no use or different on one rank is named") {
  const auto error = [](const Keys& keys, const GroupSettings& on_rank_1) {
    return on_ranks(2, [&](World& world) {
      Rig rig(world, config_for(2, 2, keys), four_tensors());
      error_of([&] {
        rig.engine.set_group({rig.parameters[0]}, world.rank() == 1 ? on_rank_1 : GroupSettings{});
      });
      return error_of([&] { rig.engine.step(); });
    })[0];
  };
  CHECK_HAS(error({kAdam}, {.beta2 = 1}), "beta2 is 1; it must be at least 0, and below 1");
  CHECK_HAS(error({kAdam}, {.lr = NAN}), "lr is nan");
  CHECK_HAS(error({}, {.beta1 = 0.9}), "beta1, which the rule that updates 'a' does not have");
  CHECK_HAS(error({kAdam}, {.lr = 0.5}), "set_group()");
}

TEST_CASE("state from elsewhere continues as it would have there") {
  ScalarAdam elsewhere;
  for (const double gradient : {1, -3, 2}) elsewhere.update(gradient);
  const Keys::value_type warm_up{"scheduler", R"({"type": "WarmupLR", "params":
      {"warmup_max_lr": 0.1, "warmup_num_steps": 2, "warmup_type": "linear"}})"};
  const auto [masters, result, samples] = on_ranks(2, [&](World& world) {
    Rig rig(world, config_for(3, 2, {kAdam, warm_up}), four_tensors());
    for (const auto& [field, value] : {std::pair(Field::master, elsewhere.weight),
                                       {Field::first_moment, elsewhere.m},
                                       {Field::second_moment, elsewhere.v}}) {
      rig.engine.write(rig.parameters[0], field, Floats(3000, static_cast<float>(value)));
    }
    rig.engine.set_updates(rig.parameters[0], 3);
    rig.engine.set_progress({.steps = 4, .skipped_steps = 1, .micro_batches = 8});
    rig.give(0, 4);
    const StepResult stepped = rig.engine.step();
    return std::tuple(rig.read(0), stepped, rig.engine.samples());
  })[0];
  elsewhere.update(4);
  CHECK(farthest_from(masters, elsewhere.weight) < 1e-6);
  CHECK(result.step == 5);
  CHECK(samples == 10);
}

TEST_CASE("a moving average is kept in FP32, saved, and swapped in on other ranks") {
  const int stage = GENERATE(0, 1, 2, 3);
  const Scratch scratch;
  const auto train = [&](int ranks, int until) {
    return on_ranks(ranks, [&](World& world) {
      Rig rig(world, config_for(stage, ranks, {rate(0.25), bucket(1024)}), four_tensors());
      rig.engine.add_state("ema");
      Checkpoints checkpoints(rig.engine, scratch / "saved");
      checkpoints.resume();
      while (rig.engine.progress().steps < until) {
        step_with(rig, {0, 1, 2}, 1);
        rig.engine.visit_pieces(moving_average(rig.engine));
      }
      checkpoints.save();
      swap_in_state(rig.engine);
      std::vector seen{rig.read(0), rig.weights(0)};
      swap_in_state(rig.engine);
      seen.push_back(rig.read(0));
      return seen;
    })[0];
  };
  train(2, 2);
  const auto seen = train(3, 4);
  double average = 0.75;
  for (const double master : {0.5, 0.25, 0.0}) average += 0.001 * (master - average);
  // BF16 would not have moved from 0.75.
  CHECK(farthest_from(seen[0], average) < 1e-6);
  CHECK(farthest_from(seen[1], 0.75) == 0);
  CHECK(farthest_from(seen[2], 0) == 0);
}

TEST_CASE("RMSprop takes the place of the config's rule") {
  const int stage = GENERATE(0, 1, 2, 3);
  const Keys::value_type key = GENERATE(kOverlap, kFp32, kCompactState);
  const auto seen = on_ranks(2, [&](World& world) {
    Rig rig(world, config_for(stage, 2, {rate(0.01), key, {"gradient_clipping", "100"}}),
            {{"a", {2500}, "unit", {.init = filled_with(1)}}});
    Engine& engine = rig.engine;
    engine.add_state("squares");
    for (const float gradient : {1.0F, -4.0F}) {
      rig.give(0, gradient);
      engine.finish_gradients();
      engine.apply_with([&](const OwnPiece& piece) {
        for_elements(
            engine, piece,
            [master = floats_in(piece.new_master.value()), g = floats_in(piece.gradient.value()),
             v = floats_in(piece.state[0]), lr = static_cast<float>(piece.lr)](std::int64_t i) {
              v[i] = 0.99F * v[i] + 0.01F * g[i] * g[i];
              master[i] -= lr * g[i] / (std::sqrt(v[i]) + 1e-8F);
            });
      });
    }
    return std::vector{rig.read(0), rig.weights(0)};
  })[0];
  double weight = 1;
  double squares = 0;
  for (const double gradient : {1.0, -2.0}) {  // The second's norm is 200, and is clipped.
    squares = 0.99 * squares + 0.01 * gradient * gradient;
    weight -= 0.01 * gradient / std::sqrt(squares);
  }
  CHECK(farthest_from(seen[0], weight) < (key == kCompactState ? 1e-4 : 1e-6));
  CHECK(farthest_from(seen[1], weight) < 1.0 / 256);
}

TEST_CASE("a rule that throws on one rank throws on all, and the step counts as skipped") {
  for (const auto& [error, progress, weights] : on_ranks(2, [](World& world) {
         Rig rig(world, config_for(2, 2), four_tensors());
         rig.engine.finish_gradients();
         const std::string own = error_of([&] {
           rig.engine.apply_with([&](const OwnPiece&) {
             if (world.rank() == 1) throw std::runtime_error("no rule today");
           });
         });
         step_with(rig, {0}, 1);
         return std::tuple(own, rig.engine.progress(), rig.weights(0));
       })) {
    CHECK(error == "rank 1: no rule today");
    CHECK((progress.steps == 2 && progress.skipped_steps == 1));
    CHECK(farthest_from(weights, 0) == 0);
  }
}

}  // namespace zerort::test
