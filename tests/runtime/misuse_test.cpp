// Bad calls: each names its cause on every rank, and none hangs.
#include <cmath>
#include <latch>
#include <stdexcept>

#include "tests/runtime/rig.hpp"

namespace zerort::test {
namespace {

/// GPUs would find a slip only at the boundary, as tests/cuda/out_of_step_test.cpp shows.
const Keys::value_type kChecked{"zerort.check_collectives", "true"};

struct Misuse {
  const char* cause;
  void (*commit)(Rig&);
};

void hand_in_view(Rig& rig, DType type, const Shape& shape) {
  Floats memory(8);
  rig.engine.gradient_ready(rig.parameters[0], ConstView(memory.data(), type, shape), nullptr);
}

const Misuse kMisuses[] = {
    {"'w' was given a second gradient",
     [](Rig& rig) {
       rig.give(0, 1);
       rig.give(0, 2);
     }},
    {"the gradient of 'w' is [7] bf16 on cpu; it must be [2, 3] bf16",
     [](Rig& rig) { hand_in_view(rig, DType::bf16, {7}); }},
    {"is [3, 2] bf16", [](Rig& rig) { hand_in_view(rig, DType::bf16, {3, 2}); }},
    {"is [6] fp32", [](Rig& rig) { hand_in_view(rig, DType::f32, {6}); }},
    {"'frozen' is frozen", [](Rig& rig) { rig.give(1, 1); }},
    {"the gradient of 'w' is already on loan",
     [](Rig& rig) {
       const Gradient first = rig.engine.gradient(rig.parameters[0]);
       rig.give(0, 1);
     }},
    {"or it was declared unused",
     [](Rig& rig) {
       rig.engine.gradient_unused(rig.parameters[0]);
       rig.give(0, 1);
     }},
    {"this Gradient is empty", [](Rig& rig) { rig.engine.gradient_ready({}); }},
    {"belongs to another Model",
     [](Rig& rig) { rig.engine.gradient_unused(Model().add_unit("unit").add("w", {6})); }},
    {"the learning rate is nan", [](Rig& rig) { rig.engine.set_learning_rate(NAN); }},
};

const std::vector<Tensor> kPair = {{"w", {2, 3}}, {"frozen", {2}, "unit", {.frozen = true}}};

}  // namespace

TEST_CASE("one rank's bad call fails there at once, then the step on all, and training goes on") {
  const Config config = config_for(GENERATE(0, 1, 2, 3), 2);
  const Misuse& misuse = kMisuses[GENERATE(range(std::size_t{0}, std::size(kMisuses)))];
  const auto seen = on_ranks(2, [&](World& world) {
    Rig rig(world, config, kPair);
    const std::string at_once = error_of<InputError>([&] {
      if (world.rank() == 1) misuse.commit(rig);
    });
    const std::string at_step = error_of<InputError>([&] { rig.engine.step(); });
    rig.give(0, 4);
    rig.engine.step();
    return std::tuple(at_once, at_step, rig.read(0));
  });
  CHECK_HAS(std::get<0>(seen[1]), misuse.cause);
  for (const auto& [at_once, at_step, weights] : seen) {
    CHECK_HAS(at_step, "rank 1: ");
    CHECK_HAS(at_step, misuse.cause);
    CHECK(farthest_from(weights, -4) == 0);
  }
}

TEST_CASE("a rank that leaves over a bad call is named to the others, with the cause") {
  const Config config = config_for(GENERATE(0, 2, 3), 3,
                                   {{"zero_optimization.overlap_comm", GENERATE("false", "true")}});
  for (const std::string& error : on_ranks(3, [&](World& world) {
         return error_of([&] {
           Rig rig(world, config, kPair);
           rig.give(0, 1);
           if (world.rank() == 1) rig.give(0, 2);
           rig.engine.step();
         });
       })) {
    CHECK_HAS(error, "'w' was given a second gradient");
  }
}

TEST_CASE("a refused buffer is released at once") {
  const auto released = on_ranks(1, [](World& world) {
    Rig rig(world, config_for(2, 1), kPair);
    int calls = 0;
    error_of([&] { rig.engine.gradient_ready(rig.parameters[0], Floats(1), [&] { ++calls; }); });
    return calls;
  });
  CHECK(released[0] == 1);
}

TEST_CASE("calls out of turn are refused") {
  const auto errors = on_ranks(2, [](World& world) {
    Rig rig(world, config_for(2, 1), kPair);
    Engine& engine = rig.engine;
    std::vector<std::string> seen = {error_of([&] { engine.apply(); })};
    engine.finish_gradients();
    seen.push_back(error_of([&] { engine.step(); }));
    engine.discard();
    seen.push_back(error_of([&] { engine.step({.tokens = 3}); }));
    Gradient loan;
    if (world.rank() == 0) loan = engine.gradient(rig.parameters[0]);
    seen.push_back(error_of([&] { engine.step(); }));
    seen.push_back(error_of([&] { rig.give(0, 1); }));
    return seen;
  })[1];
  CHECK_HAS(errors[0], "apply() needs finish_gradients()");
  CHECK_HAS(errors[1], "call apply() or discard() first");
  CHECK_HAS(errors[2], "zerort.reduction.average is not \"tokens\"");
  CHECK_HAS(errors[3], "rank 0: the gradient of 'w' was still on loan");
  CHECK_HAS(errors[4], "this rank is idle");
}

TEST_CASE("ranks whose configs or models differ are all told how") {
  for (const std::vector<std::string>& errors : on_ranks(3, [](World& world) {
         const bool odd = world.rank() == 2;
         const auto start = [&](const Config& config, const std::vector<Tensor>& tensors) {
           return error_of<InputError>([&] { const Rig rig(world, config, tensors); });
         };
         return std::vector{start(config_for(odd ? 3 : 2, 3), kPair),
                            start(config_for(2, 3), {{"w", {odd ? 7 : 6}}}),
                            start(config_for(2, 3), odd ? kPair : std::vector{kPair[0]})};
       })) {
    CHECK_HAS(errors[0], "rank 2 has zero_optimization.stage = 3");
    CHECK_HAS(errors[1], "rank 0 has parameter 'w' [6] bf16");
    CHECK_HAS(errors[1], "rank 2 has parameter 'w' [7] bf16");
    CHECK_HAS(errors[2], "rank 0 has nothing more, rank 2 has parameter 'frozen'");
  }
}

TEST_CASE("a failure while starting reaches every rank") {
  for (const std::vector<std::string>& errors : on_ranks(2, [](World& world) {
         const ParameterOptions broken{
             .init = [](std::span<float>) { throw std::runtime_error("no file"); }};
         return std::vector{error_of([&] {
                              const Rig rig(world, config_for(3, 2), {{"w", {4}, "unit", broken}});
                            }),
                            error_of<MemoryError>([&] {
                              Model model;
                              model.add_unit("unit").add("w", {1000});
                              EngineOptions options;
                              if (world.rank() == 1)
                                options.allocate = [](std::size_t) { return nullptr; };
                              const Engine engine(world, config_for(2, 2), model, options);
                            })};
       })) {
    CHECK_HAS(errors[0], "rank 0: no file");
    CHECK_HAS(errors[1], "rank 1: out of memory for 1.2 KiB of masters");
    CHECK_HAS(errors[1], "of weights");
  }
}

TEST_CASE("ranks that gather differently are all told both operations") {
  const bool other_tensor = GENERATE(false, true);
  const Config config = config_for(3, 2, {{"zerort.timeout_seconds", "20"}, kChecked});
  for (const std::string& error : on_ranks(2, [&](World& world) {
         Rig rig(world, config, {{"a", {600}, "A"}, {"b", {600}, "B"}});
         return error_of<CommunicationError>([&] {
           if (other_tensor) rig.weights(world.rank());
           for (int i = 0; i < 1 + 2 * world.rank(); ++i) rig.weights(0);
           rig.engine.step();
         });
       })) {
    CHECK_HAS(error, "out of step");
    CHECK_HAS(error, "the gather of unit 'A'");
    CHECK_HAS(error, other_tensor ? "the gather of unit 'B'" : "the reduction of bucket 0");
  }
}

TEST_CASE("ranks that close their scopes in different orders never overwrite each other") {
  for (const std::string& error : on_ranks(2, [](World& world) {
         const Config config = config_for(3, 2, {{"zero_optimization.overlap_comm", "false"}});
         Rig rig(world, config, {{"a", {600}, "A"}, {"b", {600}, "B"}});
         return error_of<CommunicationError>([&] {
           Scope first = rig.engine.forward(rig.units[0]);
           if (world.rank() == 0) first.close();
           rig.weights(1);
           rig.engine.step();
         });
       })) {
    CHECK_HAS(error, "rank 0 is in the gather of unit 'B' to offset 0");
  }
}

TEST_CASE("ranks that end a step at different micro-batches never drift apart") {
  const Config config = config_for(GENERATE(0, 1, 2, 3), 8);
  for (const std::string& error : on_ranks(2, [&](World& world) {
         Rig rig(world, config, kPair);
         return error_of<CommunicationError>([&] {
           do {
             rig.give(0, 1);
           } while (!rig.engine.step({.force_boundary = world.rank() == 0}).boundary);
         });
       })) {
    CHECK_HAS(error, "rank 0 is in the norm of step 1 after 2 micro-batches");
  }
}

TEST_CASE("ranks that set different rates never drift apart") {
  for (const std::string& error : on_ranks(2, [](World& world) {
         Rig rig(world, config_for(2, 2), kPair);
         rig.engine.set_learning_rate(0.5 + world.rank());
         return error_of([&] { rig.engine.step(); });
       })) {
    CHECK_HAS(error, "at the rate 0.5");
    CHECK_HAS(error, "at the rate 1.5");
  }
}

TEST_CASE("a stalled rank is named when the timeout ends") {
  const bool in_config = GENERATE(true, false);
  std::latch reported(1);
  const auto errors = on_ranks(2, [&](World& world) {
    world.set_timeout(std::chrono::seconds(in_config ? 30 : 2));
    Rig rig(world,
            config_for(2, 2, {{"zerort.timeout_seconds", in_config ? "2" : "null"}, kChecked}),
            kPair);
    if (world.rank() == 1) reported.wait();
    std::string error = error_of<CommunicationError>([&] { rig.engine.step(); });
    if (world.rank() == 0) reported.count_down();
    return error;
  });
  for (const std::string& error : errors) {
    CHECK_HAS(error, "rank 1 did not come to the reduction of bucket 0 (from 'w') within 2 s");
  }
}

TEST_CASE("a malformed declaration is refused where it is made") {
  Model model;
  Unit unit = model.add_unit("unit");
  const Parameter w = unit.add("w", {2});
  CHECK_HAS(error_of([&] { unit.add("w", {3}); }), "already has a tensor named 'w'");
  CHECK_HAS(error_of([&] { unit.tie("w", w); }), "already has a tensor named 'w'");
  CHECK_HAS(error_of([&] { model.add_unit("unit"); }), "already has a unit named 'unit'");
  CHECK_HAS(error_of([&] { unit.add("x", {2, -1}); }), "[2, -1] has a negative extent");
  CHECK_HAS(error_of([&] { unit.add("x", {2}, {.type = DType::i64}); }),
            "must be fp32, bf16 or fp16");
  CHECK_HAS(error_of([&] { unit.add("x", {2}, {.group = Model().add_group({})}); }),
            "another Model");
  CHECK_HAS(error_of([&] { model.add_group({.lr_scale = -1}); }), "lr_scale is -1");
}

}  // namespace zerort::test
