// Steps that go wrong on some rank: none trains on part of a gradient, and training goes on.
#include <cmath>
#include <stdexcept>

#include "tests/runtime/rig.hpp"

namespace zerort::test {
namespace {

const std::vector<Tensor> kThreeUnits = {{"a", {600}, "a"}, {"b", {600}, "b"}, {"c", {600}, "c"}};

/// Calls `moment` at six places within scopes.
using Pass = void (*)(Rig&, const std::function<void()>& moment);

void in_declared_order(Rig& rig, const std::function<void()>& moment) {
  for (const std::size_t unit : {0, 1, 2}) {
    const Scope scope = rig.engine.forward(rig.units[unit]);
    moment();
  }
  for (const std::size_t unit : {2, 1, 0}) {
    const Scope scope = rig.engine.backward(rig.units[unit]);
    moment();
    rig.give(unit, 1);
  }
}

/// Unit c is around a and then b.
void nested(Rig& rig, const std::function<void()>& moment) {
  for (const bool backward : {false, true}) {
    const auto open = [&](std::size_t unit) {
      return backward ? rig.engine.backward(rig.units[unit]) : rig.engine.forward(rig.units[unit]);
    };
    const Scope outer = open(2);
    moment();
    for (const std::size_t unit : {backward ? 1 : 0, backward ? 0 : 1}) {
      const Scope inner = open(unit);
      moment();
      if (backward) rig.give(unit, 1);
    }
    if (backward) rig.give(2, 1);
  }
}

void throw_at(Rig& rig, Pass pass, int place) {
  error_of<std::runtime_error>([&] {
    pass(rig, [&] {
      if (place-- == 0) throw std::runtime_error("the model has failed");
    });
  });
}

struct Warnings {
  EngineOptions options() {
    return {.log = [this](LogLevel level, std::string_view line) {
      (level == LogLevel::warning ? lines : notes).emplace_back(line);
    }};
  }
  std::vector<std::string> lines;
  std::vector<std::string> notes;
};

}  // namespace

TEST_CASE(
    "an exception that leaves a scope discards the step on every rank, and training goes on") {
  const auto [stage, overlap] = GENERATE(table<int, const char*>(
      {{0, "false"}, {1, "false"}, {2, "true"}, {3, "false"}, {3, "true"}}));
  // The first pass of all is taken to go in the declared order.
  const auto [pass, steps_before] =
      GENERATE(table<Pass, int>({{in_declared_order, 0}, {nested, 1}}));
  const Config config = config_for(stage, 4, {{kOverlap.first, overlap}});
  CAPTURE(stage, overlap, steps_before);
  for (const auto& [errors, masters] :
       on_ranks(2, [&, pass = pass, steps = steps_before](World& world) {
         Rig rig(world, config, kThreeUnits);
         const auto micro_batch = [&](int place) {
           throw_at(rig, pass, place);
           rig.engine.step();
         };
         for (int round = 0; round < 2 * steps; ++round) micro_batch(-1);
         std::vector<std::string> seen;
         seen.reserve(6);
         for (int place = 0; place < 6; ++place) {
           seen.push_back(error_of<InputError>([&] {
             micro_batch(world.rank() == 1 ? place : -1);
             micro_batch(place % 2 == 0 ? -1 : place - world.rank());
           }));
         }
         for (int round = 0; round < 2; ++round) micro_batch(-1);
         return std::pair(seen, all_masters(rig));
       })) {
    for (const std::string& error : errors) CHECK_HAS(error, "an exception left ");
    CHECK_HAS(errors[4], "rank 1: an exception left the backward scope of unit 'b'");
    CHECK(farthest_from(masters, -1 - steps_before) == 0);
  }
}

TEST_CASE("at stage 3 a rank may fail the step anywhere in its pass, and go straight to step()") {
  const int place = GENERATE(range(0, 7));
  const bool around = GENERATE(false, true);  // Whether unit c's scope outlasts the failure.
  CAPTURE(place, around);
  for (const auto& [error, masters] : on_ranks(2, [&](World& world) {
         Rig rig(world, config_for(3, 2), kThreeUnits);
         const auto pass = [&](int left) {
           for (const bool backward : {false, true}) {
             const auto open = [&](std::size_t unit) {
               const Unit& opened = rig.units[unit];
               return backward ? rig.engine.backward(opened) : rig.engine.forward(opened);
             };
             Scope outer = open(2);
             if (backward) rig.give(2, 1);
             if (!around) outer.close();
             for (const std::size_t unit : {1, 0}) {
               if (left-- == 0) return rig.engine.fail_step("between scopes");
               const Scope inner = open(unit);
               if (backward) rig.give(unit, 1);
             }
             if (left-- == 0) return rig.engine.fail_step("between scopes");
           }
           if (left == 0) rig.engine.fail_step("between scopes");
         };
         for (const std::size_t unit : {2, 1, 0}) rig.engine.forward(rig.units[unit]).close();
         pass(-1);  // After an evaluation.
         rig.engine.step();
         pass(world.rank() == 1 ? place : -1);
         const std::string seen = error_of<InputError>([&] { rig.engine.step(); });
         pass(-1);
         rig.engine.step();
         return std::pair(seen, all_masters(rig));
       })) {
    CHECK(error == "rank 1: between scopes");
    CHECK(farthest_from(masters, -2) == 0);
  }
}

TEST_CASE("an exception that drops a loan discards the step") {
  const Config config = config_for(GENERATE(0, 2), 2);
  for (const auto& [error, masters] : on_ranks(2, [&](World& world) {
         Rig rig(world, config, kThreeUnits);
         rig.give(2, 1);
         error_of<std::runtime_error>([&] {
           const Gradient loan = rig.engine.gradient(rig.parameters[1]);
           if (world.rank() == 0) throw std::runtime_error("the model has failed");
         });
         const std::string seen = error_of<InputError>([&] { rig.engine.step(); });
         return std::pair(seen, all_masters(rig));
       })) {
    CHECK_HAS(error, "rank 0: an exception dropped the gradient of 'b'");
    CHECK(farthest_from(masters, 0) == 0);
  }
}

TEST_CASE("an exception in an evaluation costs no step") {
  const Config config = config_for(GENERATE(2, 3), 2);
  for (const Floats& masters : on_ranks(2, [&](World& world) {
         Rig rig(world, config, kThreeUnits);
         throw_at(rig, in_declared_order, 1);
         throw_at(rig, in_declared_order, -1);
         rig.engine.step();
         return all_masters(rig);
       })) {
    CHECK(farthest_from(masters, -1) == 0);
  }
}

TEST_CASE("a rank fails the step before its pass, or between the step's halves") {
  const Config config = config_for(GENERATE(1, 3), 2);
  for (const auto& [before, between, masters] : on_ranks(2, [&](World& world) {
         Rig rig(world, config, kThreeUnits);
         world.rank() == 1 ? rig.engine.fail_step("no such file")
                           : throw_at(rig, in_declared_order, -1);
         const std::string first = error_of<InputError>([&] { rig.engine.step(); });
         throw_at(rig, in_declared_order, -1);
         rig.engine.finish_gradients();
         if (world.rank() == 0) rig.engine.fail_step("a spike");
         const std::string second = error_of<InputError>([&] { rig.engine.apply(); });
         throw_at(rig, in_declared_order, -1);
         rig.engine.step();
         return std::tuple(first, second, all_masters(rig));
       })) {
    CHECK(before == "rank 1: no such file");
    CHECK(between == "rank 0: a spike");
    CHECK(farthest_from(masters, -1) == 0);
  }
}

TEST_CASE("a skipped micro-batch is left out of the mean, and one with no gradient is not") {
  const Config config =
      config_for(GENERATE(0, 1, 2, 3), 16, {{"train_micro_batch_size_per_gpu", "2"}});
  const bool skips = GENERATE(true, false);
  for (const auto& [so_far, master, samples] : on_ranks(2, [&](World& world) {
         Rig rig(world, config, {{"w", {600}}});
         const auto short_round = [&] {
           if (world.rank() == 1 && skips) rig.engine.skip_micro_batch();
           if (world.rank() == 0) rig.give(0, 1);
         };
         short_round();
         rig.engine.step();
         const Floats mean = rig.read(0, Field::gradient);
         rig.give(0, 1);
         rig.engine.step({.force_boundary = true});
         return std::tuple(mean, rig.read(0), rig.engine.samples());
       })) {
    CHECK(farthest_from(so_far, skips ? 1 : 0.5) == 0);
    CHECK(farthest_from(master, skips ? -1 : -0.75) < 1e-7);
    CHECK(samples == (skips ? 6 : 8));
  }
}

TEST_CASE("a rank cannot both skip its micro-batch and give a gradient") {
  World::run_threads(1, [](World& world) {
    Rig rig(world, config_for(2, 1), {{"w", {4}}});
    rig.give(0, 1);
    CHECK_HAS(error_of([&] { rig.engine.skip_micro_batch(); }), "after the gradient of 'w'");
    CHECK_HAS(error_of([&] { rig.engine.step(); }), "after the gradient of 'w'");
    rig.engine.skip_micro_batch();
    CHECK_HAS(error_of([&] { rig.give(0, 1); }), "this rank is idle");
  });
}

TEST_CASE("skipped steps get a warning, ever more seldom") {
  Warnings log;
  World::run_threads(1, [&](World& world) {
    Rig rig(world, config_for(2, 1), {{"w", {4}}}, log.options());
    rig.engine.skip_micro_batch();
    rig.engine.step();
    for (int step = 0; step < 100; ++step) {
      rig.give(0, NAN);
      rig.engine.step();
    }
  });
  REQUIRE(log.lines.size() == 7);
  CHECK_HAS(log.lines[0], "step 1 is skipped, because no rank had any data");
  CHECK_HAS(log.lines[6], "step 64 is skipped, because its gradient has a NaN or an infinity");
}

TEST_CASE("the first step's printed times include its own update", "[cpu]") {
  Warnings log;
  World::run_threads(1, [&](World& world) {
    Rig rig(world, config_for(2, 1, {kAdam, {"wall_clock_breakdown", "true"}}), {{"w", {1 << 20}}},
            log.options());
    rig.engine.step();
  });
  CHECK_HAS(log.notes.back(), "step 1: ");
  CHECK(log.notes.back().find("update 0.00") == std::string::npos);
}

TEST_CASE("groups may be empty or wholly frozen, and versions follow the weights") {
  const Config config = config_for(GENERATE(0, 3), 2, {kAdam});
  for (const auto& [masters, versions] : on_ranks(2, [&](World& world) {
         Model model;
         model.add_group({.lr_scale = 3});
         Unit unit = model.add_unit("unit");
         const Parameter frozen = unit.add("frozen", {1},
                                           {.init = filled_with(2),
                                            .group = model.add_group({.weight_decay = 1}),
                                            .frozen = true});
         const Parameter w = unit.add("w", {1}, {.group = model.add_group({.lr_scale = 2})});
         Engine engine = start_engine(world, config, model);
         std::vector rises{-engine.version(frozen), -engine.version(w)};
         Gradient loan = engine.gradient(w);
         put(engine, loan.view(), {1});
         engine.gradient_ready(std::move(loan));
         engine.step();
         Floats values(2);
         engine.read(frozen, Field::master, std::span(values).first(1));
         engine.read(w, Field::master, std::span(values).last(1));
         engine.write(w, Field::master, Floats{0});
         rises[0] += engine.version(frozen);
         rises[1] += engine.version(w);
         return std::pair(values, rises);
       })) {
    CHECK(masters[0] == 2);
    CHECK(masters[1] == Approx(-0.2));  // Adam's first step is its rate.
    CHECK(versions == std::vector<std::int64_t>{0, 2});
  }
}

TEST_CASE("a Model that has been moved from is refused") {
  Model model;
  const Model taken = std::move(model);
  // NOLINTNEXTLINE(bugprone-use-after-move)
  CHECK_HAS(error_of<InputError>([&] { model.add_unit("unit"); }), "has been moved from");
}

}  // namespace zerort::test
