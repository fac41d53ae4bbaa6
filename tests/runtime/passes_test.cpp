// Gradients with no backward scope, and several backward passes in a micro-batch.
#include <cmath>

#include "tests/runtime/rig.hpp"

namespace zerort::test {
namespace {

const std::vector<Tensor> kAroundAUnit = {
    {"early", {600}, "outside"}, {"late", {600}, "outside"}, {"inner", {600}, "block"}};

TEST_CASE("a gradient with no backward scope is reduced when the last rank expects to have it") {
  const Config config = config_for(3, 2, {bucket(1), {kOverlap.first, GENERATE("false", "true")}});
  for (const auto& [held, masters] : on_ranks(2, [&](World& world) {
         Rig rig(world, config, kAroundAUnit);
         Engine& engine = rig.engine;
         const Scope standing = engine.forward(rig.units[0]);
         const bool first = world.rank() == 0;
         engine.expect_gradient(rig.parameters[0], 0);
         engine.expect_gradient(rig.parameters[1], first ? 0 : 2);
         engine.begin_backward();
         if (first) rig.give(0, 2);  // The other rank has none.
         if (first) rig.give(1, 4);
         Scope block = engine.backward(rig.units[1]);
         rig.give(2, 1);
         block.close();
         if (!first) rig.give(1, 2);
         engine.end_backward();
         const std::int64_t bytes = engine.memory().live_gradients.current_bytes;
         engine.step();
         return std::pair(bytes, Floats{rig.read(0)[599], rig.read(1)[599], rig.read(2)[599]});
       })) {
    CHECK(held == 0);
    CHECK(masters == Floats{-1, -3, -1});
  }
}

TEST_CASE("a gradient that comes after it was due is an error that names it") {
  for (const std::string& error : on_ranks(1, [&](World& world) {
         Rig rig(world, config_for(3, 1, {bucket(1)}), kAroundAUnit);
         for (const Parameter parameter : {rig.parameters[0], rig.parameters[1]}) {
           rig.engine.expect_gradient(parameter, 0);
         }
         rig.engine.begin_backward();
         const Scope block = rig.engine.backward(rig.units[1]);
         return error_of<InputError>([&] { rig.give(1, 1); });
       })) {
    CHECK_HAS(error, "'late' was given a gradient after");
  }
}

TEST_CASE("backward passes in one micro-batch add up, and are played for a rank that fails") {
  const Config config = config_for(GENERATE(0, 1, 2, 3), 2);
  for (const auto& [norm, error, master] : on_ranks(2, [&](World& world) {
         Rig rig(world, config, {{"weight", {600}}});
         const auto run_passes = [&](int passes) {
           for (int pass = 1; pass <= passes; ++pass) {
             Scope scope = rig.engine.backward(rig.units[0]);
             rig.give(0, static_cast<float>(pass + 2 * world.rank()));
             scope.close();
             rig.engine.end_backward();
           }
         };
         run_passes(2);
         const double first_norm = rig.engine.step().grad_norm;
         run_passes(2 - world.rank());
         if (world.rank() == 1) rig.engine.fail_step("between passes");
         const std::string seen = error_of<InputError>([&] { rig.engine.step(); });
         return std::tuple(first_norm, seen, rig.read(0));
       })) {
    CHECK(norm == Approx(5 * std::sqrt(600)));
    CHECK_HAS(error, "between passes");
    CHECK(farthest_from(master, -5) == 0);
  }
}

}  // namespace
}  // namespace zerort::test
