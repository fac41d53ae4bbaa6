// What a step computes, in cases small enough to work out on paper. Most are faults that users of
// other ZeRO runtimes have reported.
#include <cmath>
#include <limits>

#include "tests/runtime/rig.hpp"

namespace zerort::test {

TEST_CASE("every stage averages all of a step's micro-batches") {
  const int stage = GENERATE(0, 1, 2, 3);
  const Config config = config_for(stage, 8, {rate(0.1)});
  for (const auto& [norms, weights] : on_ranks(2, [&](World& world) {
         Rig rig(world, config, {{"w", {5}}});
         std::pair<std::vector<double>, std::vector<Floats>> seen;
         for (int round = 0; round < 12; ++round) {
           rig.give(0, static_cast<float>(round % 4 + 1 + 4 * world.rank()));
           const StepResult result = rig.engine.step();
           if (!result.boundary) continue;
           seen.first.push_back(result.grad_norm);
           seen.second.push_back(rig.read(0));
         }
         return seen;
       })) {
    REQUIRE(weights.size() == 3);
    for (int step = 0; step < 3; ++step) {
      CHECK(norms[step] == Approx(10.0623).epsilon(1e-5));
      CHECK(farthest_from(weights[step], -0.45 * (step + 1)) < 1e-6);
    }
  }
}

TEST_CASE("gradients are summed in FP32, where BF16 would stick at 256") {
  const Config config = config_for(GENERATE(0, 1, 2, 3), 1024);
  for (const Floats& weights : on_ranks(2, [&](World& world) {
         Rig rig(world, config, {{"w", {3}}});
         do {
           rig.give(0, 1);
         } while (!rig.engine.step().boundary);
         return rig.read(0);
       })) {
    CHECK(farthest_from(weights, -1) == 0);
  }
}

TEST_CASE("updates too small for BF16 add up in the master") {
  const Config config =
      config_for(GENERATE(0, 1, 2, 3), 1, {{"optimizer.params.lr", "0.000244140625"}});
  const Floats weights = on_ranks(1, [&](World& world) {
    Rig rig(world, config, {{"w", {1}, "unit", {.init = filled_with(1)}}});
    for (int step = 0; step < 64; ++step) {
      rig.give(0, 1);
      rig.engine.step();
    }
    return rig.weights(0);
  })[0];
  CHECK(weights == Floats{0.984375F});
}

TEST_CASE("the norm is of the reduced gradient") {
  const Config config = config_for(GENERATE(0, 1, 2, 3), 2, {{"gradient_clipping", "1"}});
  for (const auto& [result, weights] : on_ranks(2, [&](World& world) {
         Rig rig(world, config, {{"w", {2}}});
         rig.give(0, world.rank() == 0 ? Floats{6, 0} : Floats{0, 8});
         const StepResult stepped = rig.engine.step();
         return std::pair(stepped, rig.read(0));
       })) {
    CHECK(result.grad_norm == 5);
    CHECK(weights[0] == Approx(-0.6).margin(1e-6));
    CHECK(weights[1] == Approx(-0.8).margin(1e-6));
  }
}

TEST_CASE("an automatic clip takes the program's value, and the result reports it") {
  Config config = config_for(GENERATE(0, 1, 2, 3), 1, {{"gradient_clipping", "auto"}});
  config.supply("gradient_clipping", "0.5");
  const auto [result, weights] = on_ranks(1, [&](World& world) {
    Rig rig(world, config, {{"w", {2}}});
    rig.give(0, Floats{3, 4});
    const StepResult stepped = rig.engine.step();
    return std::pair(stepped, rig.read(0));
  })[0];
  CHECK(result.grad_norm == 5);
  CHECK(result.clip_factor == Approx(0.1));
  CHECK(weights[0] == Approx(-0.3));
  CHECK(weights[1] == Approx(-0.4));
}

TEST_CASE("token averaging weighs each token alike, and no tokens skip the step") {
  const Config config =
      config_for(GENERATE(0, 1, 2, 3), 2, {{"zerort.reduction.average", "tokens"}});
  for (const auto& [skipped, weights] : on_ranks(2, [&](World& world) {
         Rig rig(world, config, {{"w", {1}}});
         const bool first = world.rank() == 0;
         std::vector<bool> skips;
         Floats seen;
         for (const auto& [mine, others] : {std::pair(1, 3), std::pair(2, 0), std::pair(0, 0)}) {
           rig.give(0, first ? 4 : 0);
           skips.push_back(rig.engine.step({.tokens = first ? mine : others}).skipped);
           seen.push_back(rig.read(0)[0]);
         }
         return std::pair(skips, seen);
       })) {
    CHECK(skipped == std::vector{false, false, true});
    CHECK(weights == Floats{-1, -3, -3});
  }
}

TEST_CASE("ranks may skip different parameters, in different orders") {
  const int stage = GENERATE(0, 1, 2, 3);
  const bool silent = GENERATE(false, true);
  const Config config = config_for(stage, 2, {bucket(4)});
  for (const std::vector<Floats>& weights : on_ranks(2, [&](World& world) {
         Rig rig(world, config, {{"a", {6}}, {"b", {6}}, {"c", {6}}});
         Scope scope = rig.engine.backward(rig.units[0]);
         if (world.rank() == 0) {
           rig.give(0, 2);
           rig.give(2, 1);
         } else if (!silent) {
           rig.give(2, 3);
           rig.give(1, 4);
         }
         scope.close();
         rig.engine.step();
         return std::vector{rig.read(0), rig.read(1), rig.read(2)};
       })) {
    CHECK(farthest_from(weights[0], -1) == 0);
    CHECK(farthest_from(weights[1], silent ? 0 : -2) == 0);
    CHECK(farthest_from(weights[2], silent ? -0.5 : -2) == 0);
  }
}

TEST_CASE("a parameter that no rank used is updated with zeros, or else keeps its own count") {
  const int stage = GENERATE(0, 1, 2, 3);
  const int ranks = GENERATE(1, 3);
  const Config config = config_for(stage, ranks, {kAdam});
  for (const Floats& weights : on_ranks(ranks, [&](World& world) {
         Rig rig(world, config,
                 {{"a", {1}}, {"b", {1}}, {"c", {1}, "unit", {.skip_if_unused = true}}});
         for (int step = 0; step < 3; ++step) {
           if (step != 1 && world.rank() == ranks - 1) rig.give(2, 1);
           if (step != 1) rig.give(1, 1);
           rig.give(0, 1);
           rig.engine.step();
         }
         return Floats{rig.read(0)[0], rig.read(1)[0], rig.read(2)[0]};
       })) {
    CHECK(weights[0] == Approx(-0.3).margin(1e-6));
    CHECK(weights[1] == Approx(-0.248806).margin(1e-6));
    CHECK(weights[2] == Approx(-0.2).margin(1e-6));
  }
}

TEST_CASE("a gradient that is not finite skips the step on all ranks, and leaves no trace") {
  const int stage = GENERATE(0, 1, 2, 3);
  const float bad = GENERATE(INFINITY, NAN);
  const Config config = config_for(
      stage, 4,
      {kAdam, {"scheduler", R"({"type": "WarmupLR", "params": {"warmup_num_steps": 4}})"}});
  const auto run = [&](int bad_steps) {
    return on_ranks(2, [&](World& world) {
      Rig rig(world, config, {{"w", {600}}});
      int reported = 0;
      for (int step = 0; step < 4 + bad_steps; ++step) {
        Floats values(600, 1);
        if (step >= 2 && step < 2 + bad_steps && world.rank() == 1) values[0] = bad;
        rig.give(0, values);
        rig.engine.step();
        rig.give(0, 2);
        const StepResult result = rig.engine.step();
        if (result.skipped && !std::isfinite(result.grad_norm)) ++reported;
      }
      const bool counted =
          reported == bad_steps && rig.engine.progress().skipped_steps == bad_steps;
      return std::pair(counted, std::vector{rig.read(0), rig.read(0, Field::first_moment),
                                            rig.read(0, Field::second_moment)});
    });
  };
  const auto clean = run(0)[0].second;
  CHECK(clean[0][0] < 0);
  for (const auto& [counted, state] : run(3)) {
    CHECK(counted);
    CHECK(state == clean);
  }
}

TEST_CASE("a forced boundary gives the bits of a step of that length") {
  const int stage = GENERATE(0, 1, 2, 3);
  const auto run = [&](int micro_batches) {
    const Config config = config_for(stage, micro_batches, {kAdam, {"gradient_clipping", "1"}});
    return on_ranks(3, [&](World& world) {
      Rig rig(world, config, {{"w", {1000}}});
      StepResult result;
      for (int round = 0; round < 4; ++round) {
        Floats values(1000);
        for (int i = 0; i < 1000; ++i)
          values[i] = std::sin(static_cast<float>(i * *rig.engine.micro_batch()));
        rig.give(0, values);
        result = rig.engine.step({.force_boundary = round % 2 == 1});
      }
      return std::tuple(result.step, result.grad_norm, rig.read(0));
    })[0];
  };
  CHECK(std::get<0>(run(6)) == 2);
  CHECK(run(30) == run(6));
}

TEST_CASE("a short last round leaves ranks idle, and numbers every micro-batch once") {
  const Config config = config_for(2, 4);
  const auto numbers = on_ranks(3, [&](World& world) {
    Rig rig(world, config, {{"w", {1}}});
    std::vector<std::int64_t> seen;
    for (int round = 0; round < 4; ++round) {
      seen.push_back(rig.engine.micro_batch().value_or(-1));
      rig.engine.step();
    }
    return seen;
  });
  CHECK(numbers ==
        std::vector<std::vector<std::int64_t>>{{0, 3, 4, 7}, {1, -1, 5, -1}, {2, -1, 6, -1}});
}

TEST_CASE("a step in halves can be discarded after a look at the norm") {
  const Config config = config_for(GENERATE(0, 1, 2, 3), 2);
  for (const auto& [progress, weights] : on_ranks(2, [&](World& world) {
         Rig rig(world, config, {{"w", {4}}});
         for (const float gradient : {1.0F, 100.0F, 2.0F}) {
           rig.give(0, gradient);
           *rig.engine.finish_gradients() > 10 ? rig.engine.discard() : rig.engine.apply();
         }
         return std::pair(rig.engine.progress(), rig.weights(0));
       })) {
    CHECK(progress.steps == 3);
    CHECK(progress.skipped_steps == 1);
    CHECK(farthest_from(weights, -3) == 0);
  }
}

TEST_CASE("groups scale the rate that the loop sets, and have their own decay") {
  const Config config = config_for(GENERATE(0, 3), 2, {{"optimizer.params.weight_decay", "0.5"}});
  const auto [lr, weights] = on_ranks(2, [&](World& world) {
    Model model;
    Unit unit = model.add_unit("unit");
    const Group group = model.add_group({.lr_scale = 2, .weight_decay = 0});
    const Parameter plain = unit.add("plain", {1}, {.init = filled_with(8)});
    const Parameter grouped = unit.add("grouped", {1}, {.init = filled_with(8), .group = group});
    Engine engine = start_engine(world, config, model);
    engine.set_learning_rate(0.25);
    for (const Parameter parameter : {grouped, plain}) {
      Gradient loan = engine.gradient(parameter);
      put(engine, loan.view(), {1});
      engine.gradient_ready(std::move(loan));
    }
    const double used = engine.step().lr;
    const Scope all = engine.gather_all();
    return std::pair(used, Floats{get(engine, all[plain])[0], get(engine, all[grouped])[0]});
  })[1];
  CHECK(lr == 0.25);
  CHECK(weights == Floats{8 - 0.25 * (1 + 0.5 * 8), 8 - 0.5 * 1});
}

}  // namespace zerort::test
