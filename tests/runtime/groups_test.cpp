// Weights and gradient sums that are sharded in groups, on several hosts.
#include <cmath>

#include "tests/runtime/rig.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/simulated_hosts.hpp"

namespace zerort::test {
namespace {

const Keys::value_type kOrdered{"zerort.reduction.algorithm", "ordered"};
Keys::value_type weights_in(const char* size) { return {"zerort.sharding.weights", size}; }
Keys::value_type sums_in(const char* size) { return {"zerort.sharding.gradients", size}; }

template <class Body>
auto on_hosts(const std::vector<int>& hosts, const Body& body) {
  std::vector<std::invoke_result_t<Body, World&>> results(hosts.size());
  run_on_hosts(hosts,
               [&](World& world, const MessagesSent&) { results[world.rank()] = body(world); });
  return results;
}

/// Two units, with a frozen tensor and one of another type.
std::vector<Tensor> grouped_tensors() {
  const auto waves = [](std::span<float> values) {
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));
  };
  return {{"a", {60, 50}, "first", {.init = waves}},
          {"base", {1100}, "first", {.init = waves, .frozen = true}},
          {"b", {257}, "second", {.init = waves}},
          {"c", {700}, "second", {.init = waves, .type = DType::f32}}};
}

/// Each gradient follows from the weights that its scope shows, so a stale copy changes the result.
void run_grouped_steps(Rig& rig, int until) {
  Engine& engine = rig.engine;
  while (engine.progress().steps < until) {
    const Floats base = rig.weights(1);
    rig.weights(2);
    for (const auto& members : {std::vector<std::size_t>{3, 2}, {0}}) {
      const Scope scope = engine.backward(rig.unit_of(members[0]));
      for (const std::size_t tensor : members) {
        if (!engine.micro_batch() || engine.frozen(rig.parameters[tensor])) continue;
        const auto number = static_cast<std::size_t>(engine.micro_batch().value_or(0));
        Floats values = get(engine, scope[rig.parameters[tensor]]);
        for (std::size_t i = 0; i < values.size(); ++i)
          values[i] = (values[i] + base[(i + 97 * number) % base.size()]) / 64;
        rig.give(tensor, values);
      }
    }
    engine.step();
  }
}

/// Seven micro-batches a step, so that some ranks are idle in the last round.
Floats trained_on(const std::vector<int>& hosts, int stage, const Keys& keys, int steps = 3) {
  const auto all = on_hosts(hosts, [&](World& world) {
    Rig rig(world, config_for(stage, 7, keys), grouped_tensors());
    run_grouped_steps(rig, steps);
    return all_masters(rig);
  });
  CHECK(same_bits(all.front(), all.back()));
  return all.front();
}

}  // namespace

TEST_CASE("weights in groups change no bit") {
  using Hosts = std::vector<int>;
  const auto [hosts, group, also] = GENERATE(table<Hosts, Keys::value_type, Keys>({
      {hosts_of(4, 2), weights_in("host"), {kAdam}},
      {hosts_of(4, 2), weights_in("1"), {kAdam, {"zerort.state", "compact"}}},
      {hosts_of(6, 4), {"zero_optimization.zero_hpz_partition_size", "2"}, {kAdam, bucket(1)}},
      {hosts_of(6, 2),
       weights_in("3"),
       {{"bf16.enabled", "false"}, {"fp16.enabled", "true"}, {"fp16.loss_scale", "1"}}},
      {hosts_of(4, 2),
       weights_in("host"),
       {{"zero_optimization.stage3_param_persistence_threshold", "300"},
        {"zero_optimization.overlap_comm", "false"}}},
  }));
  CAPTURE(hosts, group, also);
  Keys keys = also;
  keys.insert(keys.end(), {group, kOrdered});
  CHECK(same_bits(trained_on(hosts, 3, keys), trained_on({0}, 3, also)));
}

TEST_CASE("sums in groups follow the float64 mean, also when it is read part-way") {
  const auto [ranks, stage, keys] = GENERATE(table<int, int, Keys>({
      {4, 2, {sums_in("host")}},
      {4, 3, {sums_in("host"), weights_in("host"), bucket(1)}},
      {4, 3, {sums_in("1"), weights_in("2")}},
      {6, 2, {sums_in("3")}},
      {4, 2, {sums_in("2"), kFp32, {"zerort.reduction.algorithm", "native"}}},
      {4, 3, {sums_in("2"), kFp32, {"zerort.reduction.average", "before"}}},
  }));
  CAPTURE(ranks, stage, keys);
  const auto term = [](std::int64_t number, std::size_t i) {
    return std::ldexp(static_cast<float>((7 * i + 31 * number) % 127), -static_cast<int>(number));
  };
  const auto [part_way, masters, own, norm] =
      on_hosts(hosts_of(ranks, 2), [&, ranks = ranks, stage = stage, keys = keys](World& world) {
        Rig rig(world, config_for(stage, 2 * ranks, keys),
                {{"a", {3001}}, {"own", {5}, "unit", {.placement = Placement::rank_local}}});
        Floats first_round;
        for (;;) {
          Scope scope = rig.engine.backward(rig.unit_of(0));
          Floats values(rig.size(0));
          for (std::size_t i = 0; i < values.size(); ++i)
            values[i] = term(rig.engine.micro_batch().value_or(0), i);
          rig.give(0, values);
          rig.give(1, 1);
          scope.close();
          if (const StepResult result = rig.engine.step(); result.boundary)
            return std::tuple(first_round, rig.read(0), rig.read(1), result.grad_norm);
          first_round = rig.read(0, Field::gradient);
        }
      }).back();

  double squares = 5.0 / ranks;  // Each rank's own parameter has 2 of the 2N terms.
  double worst = 0;
  for (std::size_t i = 0; i < masters.size(); ++i) {
    double sum = 0;
    for (int number = 0; number < 2 * ranks; ++number) {
      if (number == ranks) worst = std::max(worst, std::abs(part_way[i] / sum * ranks - 1));
      sum += term(number, i);
    }
    const double mean = sum / (2 * ranks);
    worst = std::max(worst, std::abs(masters[i] / mean + 1));
    squares += mean * mean;
  }
  CHECK(worst < 1e-6);
  CHECK(farthest_from(own, -1.0 / ranks) < 1e-6);
  CHECK(norm == Approx(std::sqrt(squares)).epsilon(1e-6));
}

TEST_CASE("groups work with tensor parallelism and with rules that need whole tensors") {
  const auto [ranks, also] = GENERATE(table<int, Keys::value_type>({
      {8, {"tensor_parallel.autotp_size", "2"}},
      {4, {"optimizer", R"({"type": "Muon", "params": {"lr": 0.02}})"}},
      {4, {"optimizer", R"({"type": "Lamb", "params": {"lr": 0.02}})"}},
  }));
  CAPTURE(also);
  const Floats grouped = trained_on(hosts_of(ranks, ranks / 2), 3,
                                    {kFp32, also, weights_in("host"), sums_in("host")}, 2);
  const Floats plain = trained_on(hosts_of(2, 2), 3, {kFp32, also}, 2);
  CHECK_THAT(grouped, Catch::Matchers::Approx(plain).margin(1e-4));
}

TEST_CASE("a load, a write and a freeze reach the groups' copies") {
  const Scratch scratch;
  const auto go_on = [&](World& world, const Keys& keys, const char* from, const char* to) {
    Rig rig(world, config_for(3, 4, keys), grouped_tensors());
    run_grouped_steps(rig, 1);
    rig.weights(0);
    if (from != nullptr) load_checkpoint(rig.engine, scratch / from);
    run_grouped_steps(rig, static_cast<int>(rig.engine.progress().steps) + 1);
    rig.weights(1);
    rig.engine.write(rig.parameters[1], Field::master, Floats(rig.size(1), 0.5));
    rig.engine.freeze({rig.parameters[2]});
    run_grouped_steps(rig, static_cast<int>(rig.engine.progress().steps) + 2);
    rig.engine.unfreeze({rig.parameters[2]});
    Checkpoints(rig.engine, scratch / to).save();
    return all_masters(rig);
  };
  const Keys grouped{kAdam, kOrdered, weights_in("host")};
  const auto alone = [&](const char* from, const char* to) {
    return on_ranks(1, [&](World& world) { return go_on(world, {kAdam}, from, to); })[0];
  };
  alone(nullptr, "first");
  const Floats in_groups = on_hosts(
      hosts_of(4, 2), [&](World& world) { return go_on(world, grouped, "first", "grouped"); })[0];
  CHECK(same_bits(in_groups, alone("first", "second")));
  CHECK(same_bits(alone("grouped", "third"), alone("second", "fourth")));
}

TEST_CASE("sharding within hosts sends the weights and the sums once a step", "[cpu]") {
  constexpr std::int64_t kElements = 1 << 17;
  const auto bytes_a_parameter = [](const Keys& keys) {
    double total = 0;
    for (const std::int64_t bytes : on_hosts(hosts_of(4, 2), [&](World& world) {
           Rig rig(world, config_for(3, 32, keys), {{"a", {kElements}}});
           const std::int64_t before = world.network_bytes();
           do {
             rig.weights(0);
             const Scope scope = rig.engine.backward(rig.unit_of(0));
             rig.give(0, 1);
           } while (!rig.engine.step().boundary);
           return world.network_bytes() - before;
         })) {
      total += static_cast<double>(bytes) / kElements;
    }
    return total;
  };
  // Two bytes of weights and four of sums. A single unit stays gathered for its backward pass.
  CHECK(bytes_a_parameter({weights_in("host"), sums_in("host")}) == Approx(6).epsilon(0.02));
  CHECK(bytes_a_parameter({}) == Approx(8 * 6).epsilon(0.02));
}

TEST_CASE("groups that cannot be made are refused by name on every rank", "[cpu]") {
  const auto [hosts, keys, cause] = GENERATE(table<std::vector<int>, Keys, std::string>({
      {{0, 0, 1, 1}, {weights_in("3")}, "weights is 3; it must divide the number of ranks, 4"},
      {{0, 0}, {sums_in("4")}, "gradients is 4; it must divide"},
      {{0, 0, 1}, {sums_in("host")}, "do not lie on their 2 hosts in equal runs"},
      {{0, 1, 0, 1}, {weights_in("host")}, "zerort.sharding.weights is \"host\", but"},
      {{0, 1},
       {sums_in("host"), {"tensor_parallel.autotp_size", "2"}},
       "a multiple of tensor_parallel.autotp_size, 2"},
  }));
  for (const std::string& error : on_hosts(hosts, [&, keys = keys](World& world) {
         return error_of<InputError>([&] { Rig(world, config_for(3, 4, keys), {{"a", {9}}}); });
       })) {
    CHECK_HAS(error, cause);
  }
}

TEST_CASE("DeepSpeed's size of a group is capped, and gets a warning if it does not fit", "[cpu]") {
  const auto warnings = [](const char* size) {
    return on_hosts({0, 0, 1}, [&](World& world) {
      std::string log;
      const Rig rig(world, config_for(3, 3, {{"zero_optimization.zero_hpz_partition_size", size}}),
                    {{"a", {9}}}, {.log = [&](LogLevel level, std::string_view line) {
                      if (level == LogLevel::warning) log += line;
                    }});
      return log;
    })[0];
  };
  CHECK(warnings("16").empty());
  CHECK_HAS(warnings("2"), "zero_hpz_partition_size is 2; it must divide");
}

}  // namespace zerort::test
