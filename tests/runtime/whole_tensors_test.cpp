#include <cmath>

#include "tests/runtime/rig.hpp"

namespace zerort::test {
namespace {

/// Long enough to span all owners, and several buckets.
constexpr int kSpanning = 2000;

/// Whole numbers that differ from element to element, and are exact in BF16 for small factors.
Floats ramp(float factor) {
  Floats values(kSpanning);
  for (int i = 0; i < kSpanning; ++i) values[i] = factor * static_cast<float>(i % 17);
  return values;
}

}  // namespace

TEST_CASE("a gradient can be read whole after its buffers are gone") {
  const Config config =
      config_for(GENERATE(0, 1, 2, 3), 8, {bucket(1), {"gradient_clipping", "1"}});
  for (const auto& [live, gradients] : on_ranks(4, [&](World& world) {
         Rig rig(world, config, {{"w", {kSpanning}}});
         std::vector<Floats> seen;
         for (int round = 0; round < 2; ++round) {
           rig.hand_in(0, ramp(static_cast<float>(*rig.engine.micro_batch())));
           rig.engine.finish_gradients();
           seen.push_back(rig.read(0, Field::gradient));
         }
         return std::pair(rig.engine.memory().live_gradients.current_bytes, seen);
       })) {
    CHECK(live == 0);
    CHECK(gradients[0] == ramp(1.5));  // The mean of 0 to 3,
    CHECK(gradients[1] == ramp(3.5));  // and of 0 to 7.
  }
}

TEST_CASE("an edited gradient gives the bits of a step that had it from the start") {
  const Config config = config_for(GENERATE(0, 1, 2, 3), 4, {kAdam, {"gradient_clipping", "1"}});
  const auto run = [&](bool edit) {
    return on_ranks(4, [&](World& world) {
      Rig rig(world, config, {{"kept", {kSpanning}}, {"edited", {kSpanning}}});
      edit ? rig.give(1, INFINITY) : rig.give(1, ramp(2));
      rig.give(0, ramp(3));
      rig.engine.finish_gradients();
      if (edit) rig.engine.write(rig.parameters[1], Field::gradient, ramp(2));
      const double norm = rig.engine.apply().grad_norm;
      return std::tuple(norm, rig.read(0), rig.read(1, Field::second_moment));
    });
  };
  CHECK(run(true) == run(false));
}

TEST_CASE("one rank's write to a gradient of its own leaves the shared ones as they were") {
  const Config config = config_for(GENERATE(0, 1, 2, 3), 2);
  for (const std::vector<Floats>& seen : on_ranks(2, [&](World& world) {
         Rig rig(
             world, config,
             {{"shared", {kSpanning}}, {"own", {1}, "unit", {.placement = Placement::rank_local}}});
         rig.give(0, ramp(2));
         rig.engine.finish_gradients();
         if (world.rank() == 0) rig.engine.write(rig.parameters[1], Field::gradient, Floats{1});
         const Floats gradient = rig.read(0, Field::gradient);
         rig.engine.apply();
         return std::vector{gradient, rig.read(0)};
       })) {
    CHECK(seen == std::vector{ramp(2), ramp(-2)});
  }
}

TEST_CASE("a written master or moment is what the next step starts from") {
  const int stage = GENERATE(0, 1, 2, 3);
  const Config config = config_for(stage, 3, {{"optimizer.params.momentum", "0.5"}, kOverlap});
  for (const std::vector<Floats>& seen : on_ranks(3, [&](World& world) {
         Rig rig(world, config,
                 {{"w", {kSpanning}}, {"frozen", {kSpanning}, "unit", {.frozen = true}}});
         const Scope open = rig.engine.forward(rig.units[0]);
         rig.engine.write(rig.parameters[0], Field::master, ramp(5));
         rig.engine.write(rig.parameters[1], Field::master, ramp(7));
         rig.engine.write(rig.parameters[0], Field::first_moment, ramp(4));
         const Floats written = get(rig.engine, open[rig.parameters[0]]);
         rig.give(0, ramp(1));
         rig.engine.step();
         return std::vector{written, get(rig.engine, open[rig.parameters[0]]), rig.weights(1),
                            rig.read(0, Field::first_moment)};
       })) {
    CHECK(seen == std::vector{ramp(5), ramp(2), ramp(7), ramp(3)});
  }
}

TEST_CASE("a bad read or write is refused on every rank, and the engine goes on") {
  const Config config = config_for(GENERATE(0, 3), 2);
  for (const std::vector<std::string>& errors : on_ranks(2, [&](World& world) {
         Rig rig(world, config, {{"w", {4}}});
         const Parameter w = rig.parameters[0];
         Floats uneven(4 + world.rank());
         const Floats by_rank(4, static_cast<float>(world.rank()));
         std::vector<std::string> seen = {
             error_of<InputError>([&] { rig.engine.read(w, Field::master, uneven); }),
             error_of<InputError>([&] { rig.read(0, Field::second_moment); }),
             error_of<InputError>([&] { rig.read(0, Field::gradient); }),
             error_of<InputError>([&] { rig.engine.write(w, Field::master, by_rank); })};
         rig.give(0, 1);
         rig.engine.step();
         seen.push_back(std::to_string(rig.read(0)[3]));
         return seen;
       })) {
    CHECK_HAS(errors[0], "rank 1: 'w' has 4 elements, but the span for its master has 5");
    CHECK_HAS(errors[1], "keeps no second moment for 'w'");
    CHECK_HAS(errors[2], "can be read only after finish_gradients()");
    CHECK_HAS(errors[3], "different values for the master of 'w'");
    CHECK(errors[4] == "-1.000000");
  }
}

}  // namespace zerort::test
