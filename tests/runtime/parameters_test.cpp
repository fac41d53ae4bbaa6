// Tied, frozen, empty, rank-local and tensor-sharded parameters.
#include <cmath>

#include "tests/runtime/rig.hpp"

namespace zerort::test {

TEST_CASE("a tied weight has one state, and one gradient from both of its uses") {
  const int stage = GENERATE(0, 1, 2, 3);
  // With 4 micro-batches, two ranks are idle in the second round, and never open the loan.
  const int micro_batches = GENERATE(3, 4);
  const Config config = config_for(stage, micro_batches, {rate(0.1), kOverlap});
  for (const auto& [norm, weights] : on_ranks(3, [&](World& world) {
         Model model;
         Unit embedding = model.add_unit("embedding");
         const Parameter tied = embedding.add("wte", {7, 2});
         Unit head = model.add_unit("head");
         head.add("unused", {300});
         head.tie("lm_head", tied);
         Engine engine = start_engine(world, config, model);

         StepResult result;
         while (!result.boundary) {
           const bool busy = engine.micro_batch().has_value();
           Gradient loan;
           Scope scope = engine.backward(head);
           if (busy) loan = engine.gradient(tied);
           if (busy) put(engine, loan.view(), Floats(14, get(engine, loan.view())[13] + 1));
           scope.close();
           scope = engine.backward(embedding);
           if (busy) put(engine, loan.view(), Floats(14, get(engine, loan.view())[13] + 2));
           if (busy) engine.gradient_ready(std::exchange(loan, {}));
           scope.close();
           result = engine.step();
         }
         Floats master(14);
         engine.read(tied, Field::master, master);
         const Floats in_head = get(engine, engine.forward(head)[tied]);
         return std::pair(
             result.grad_norm,
             std::vector{master, in_head, get(engine, engine.forward(embedding)[tied])});
       })) {
    CHECK(norm == Approx(11.225).epsilon(1e-5));
    CHECK(farthest_from(weights[0], -0.3) < 1e-7);
    CHECK(farthest_from(weights[1], static_cast<float>(BFloat16(-0.3F))) == 0);
    CHECK(weights[2] == weights[1]);
  }
}

TEST_CASE("a loan may stay open over two backward scopes of one unit") {
  const Config config = config_for(GENERATE(2, 3), GENERATE(2, 3));
  for (const Floats& weights : on_ranks(2, [&](World& world) {
         Rig rig(world, config, {{"shared", {600}, "twice"}, {"other", {600}, "once"}});
         do {
           const bool busy = rig.engine.micro_batch().has_value();
           Scope scope = rig.engine.backward(rig.units[0]);
           Gradient loan = rig.engine.gradient(rig.parameters[0]);
           scope = rig.engine.backward(rig.units[1]);
           if (busy) rig.give(1, 1);
           scope = rig.engine.backward(rig.units[0]);
           put(rig.engine, loan.view(), Floats(600, 5));
           if (busy) rig.engine.gradient_ready(std::exchange(loan, {}));
           loan = {};
           scope.close();
         } while (!rig.engine.step().boundary);
         return Floats{rig.read(0)[599], rig.read(1)[0]};
       })) {
    CHECK(weights == Floats{-5, -1});
  }
}

TEST_CASE("a loan that outlasts its scope loses nothing of the gradients that share its bucket") {
  const Config config = config_for(GENERATE(2, 3), 1, {bucket(512)});
  const Floats weights = on_ranks(1, [&](World& world) {
    Rig rig(world, config, {{"weight", {600}}, {"bias", {8}}});
    Scope scope = rig.engine.backward(rig.units[0]);
    Gradient bias = rig.engine.gradient(rig.parameters[1]);
    rig.give(0, 2);
    scope.close();
    rig.engine.gradient_ready(std::move(bias));
    rig.engine.step();
    return rig.read(0);
  })[0];
  CHECK(farthest_from(weights, -2) == 0);
}

TEST_CASE("a frozen parameter keeps its values, and costs only its weights") {
  const int stage = GENERATE(0, 1, 2, 3);
  const Config config = config_for(stage, 2, {kAdam, {"optimizer.params.weight_decay", "0.5"}});
  constexpr std::int64_t kElements = 1 << 16;
  for (const auto& [bytes, values] : on_ranks(2, [&](World& world) {
         Rig rig(world, config,
                 {{"frozen", {kElements}, "unit", {.init = filled_with(1.5), .frozen = true}},
                  {"w", {3}}});
         const MemoryReport report = rig.engine.memory();
         const std::int64_t held = report.total.current_bytes - bytes_under(report, "inboxes") -
                                   bytes_under(report, "offload buffers");
         rig.give(1, 1);
         rig.engine.step();
         return std::pair(held, std::vector{rig.read(0), rig.weights(0), rig.read(1)});
       })) {
    CHECK(bytes < 2 * kElements / (stage == 3 ? 2 : 1) + 12288);
    CHECK(farthest_from(values[0], 1.5) == 0);
    CHECK(farthest_from(values[1], 1.5) == 0);
    CHECK(farthest_from(values[2], -0.1) < 1e-6);
  }
}

TEST_CASE("empty parameters change nothing, and keep their shapes") {
  const Config config = config_for(GENERATE(0, 1, 2, 3), 2, {kAdam, {"gradient_clipping", "1"}});
  const auto run = [&](const std::vector<std::int64_t>& sizes) {
    std::vector<Tensor> tensors;
    tensors.reserve(sizes.size());
    for (const std::int64_t size : sizes) {
      tensors.push_back(
          {"t" + std::to_string(tensors.size()), size == 0 ? Shape{0, 4} : Shape{size}});
    }
    return on_ranks(2, [&](World& world) {
      Rig rig(world, config, tensors);
      for (std::size_t i = sizes.size(); i-- > 0;)
        rig.give(i, static_cast<float>(sizes[i] + world.rank()));
      Floats seen{static_cast<float>(rig.engine.step().grad_norm)};
      for (std::size_t i = 0; i < sizes.size(); ++i) {
        for (const float value : rig.read(i)) seen.push_back(value);
        const Scope scope = rig.engine.forward(rig.units[0]);
        if (scope[rig.parameters[i]].shape() != tensors[i].shape) seen.push_back(NAN);
      }
      return seen;
    });
  };
  CHECK(run({0, 3, 0, 3, 0, 6, 0}) == run({3, 3, 6}));
  CHECK(run({0})[0] == Floats{0});
  CHECK(run({})[0] == Floats{0});
}

TEST_CASE("an expert's gradient has the same scale wherever the expert lives") {
  const int stage = GENERATE(0, 1, 2, 3);
  const Placement placement = GENERATE(Placement::replicated, Placement::rank_local);
  const Config config = config_for(stage, 4);
  const auto seen = on_ranks(4, [&](World& world) {
    std::vector<Tensor> tensors = {{"shared", {4}, "trunk"}};
    if (placement == Placement::replicated || world.rank() == 2) {
      tensors.push_back({"expert", {8}, "expert", {.placement = placement}});
    }
    Rig rig(world, config, tensors);
    if (world.rank() == 2) rig.give(1, 8);
    rig.give(0, 1);
    const double norm = rig.engine.step().grad_norm;
    return std::pair(norm, tensors.size() == 2 ? rig.weights(1) : Floats{});
  });
  for (const auto& [norm, weights] : seen) CHECK(norm == 6);  // sqrt(4 * 1 + 8 * 4)
  CHECK(farthest_from(seen[2].second, -2) == 0);
}

TEST_CASE("an infinity in one rank's own parameter skips the step on all") {
  const Config config = config_for(GENERATE(0, 2, 3), 2);
  for (const int skipped : on_ranks(2, [&](World& world) {
         Rig rig(world, config, {{"own", {3}, "unit", {.placement = Placement::rank_local}}});
         rig.give(0, world.rank() == 1 ? INFINITY : 1);
         return rig.engine.step().skipped ? 1 : 0;
       })) {
    CHECK(skipped == 1);
  }
}

TEST_CASE("the norm counts every tensor slice, and a replicated parameter once") {
  const Config config = config_for(GENERATE(0, 1, 2, 3), 2, {{"tensor_parallel.autotp_size", "2"}});
  const auto seen = on_ranks(4, [&](World& world) {
    const auto slice = static_cast<float>(world.rank() % 2);
    Rig rig(world, config,
            {{"replicated", {400}, "unit", {.init = filled_with(10 + slice)}},
             {"sharded",
              {300},
              "unit",
              {.init = filled_with(20 + slice), .placement = Placement::tensor_sharded}}});
    const auto batch = static_cast<float>(*rig.engine.micro_batch());
    rig.give(1, (1 + slice) * (1 + 2 * batch));
    rig.give(0, 2 * batch);
    const auto norm = static_cast<float>(rig.engine.step().grad_norm);
    return Floats{norm, rig.weights(0)[399], rig.weights(1)[299],
                  static_cast<float>(rig.engine.data_group().rank()),
                  static_cast<float>(rig.engine.tensor_group().rank())};
  });
  const float norm = 80;  // sqrt(400 * 1 + 300 * 4 + 300 * 16)
  CHECK(seen ==
        std::vector<Floats>{
            {norm, 9, 18, 0, 0}, {norm, 9, 17, 0, 1}, {norm, 9, 18, 1, 0}, {norm, 9, 17, 1, 1}});
}

TEST_CASE("init runs once for each parameter, in order, on rank 0") {
  const Config config = config_for(3, 3);
  const auto calls = on_ranks(3, [&](World& world) {
    std::string order;
    const auto noting = [&](char letter) {
      return ParameterOptions{.init = [&order, letter](std::span<float>) { order += letter; }};
    };
    const Rig rig(world, config,
                  {{"a", {5}, "0", noting('a')},
                   {"b", {0}, "1", noting('b')},
                   {"c", {900}, "1", noting('c')}});
    return order;
  });
  CHECK(calls == std::vector<std::string>{"abc", "", ""});
}

}  // namespace zerort::test
