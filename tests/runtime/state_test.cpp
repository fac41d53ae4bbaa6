// What an engine stores of each parameter, and where stage 3 finds its weights.
#include <algorithm>
#include <bit>
#include <cmath>

#include "tests/runtime/rig.hpp"

namespace zerort::test {
namespace {

const Keys::value_type kCompact{"zerort.state", "compact"};

Floats wave(std::size_t count, float frequency) {
  Floats values(count);
  for (std::size_t i = 0; i < count; ++i)
    values[i] = std::sin(frequency * static_cast<float>(i + 1));
  return values;
}

Floats rounded(Floats values) {
  for (float& value : values) value = static_cast<float>(BFloat16(value));
  return values;
}

std::int64_t current_bytes(const MemoryReport& report, std::string_view label) {
  std::int64_t bytes = 0;
  for (const MemoryUse& use : report.allocated)
    bytes += use.label.ends_with(label) ? use.current_bytes : 0;
  return bytes;
}

}  // namespace

TEST_CASE("masters keep their bits at ties, infinities and NaNs, and weights are their rounding") {
  Floats masters = wave(1000, 0.37F);
  const std::uint32_t hard[] = {0x3F808000, 0x3F818000, 0xBF808000, 0x00008000,
                                0x80000000, 0x00000001, 0x7F7F8000, 0x7F7FFFFF,
                                0x7F800000, 0xFF800000, 0x7FC00000, 0xFFC00000};
  for (std::size_t i = 0; i < masters.size(); i += 7)
    masters[i] = std::bit_cast<float>(hard[i % 12]);
  const Config config = config_for(GENERATE(0, 1, 2, 3), 3);
  const auto seen = on_ranks(3, [&](World& world) {
    Rig rig(world, config, {{"w", {1000}}});
    rig.engine.write(rig.parameters[0], Field::master, masters);
    return std::pair(rig.read(0), rig.weights(0));
  });
  for (const auto& [master, weights] : seen) {
    CHECK(same_bits(master, masters));
    CHECK(same_bits(weights, rounded(masters)));
  }
}

TEST_CASE("compact state has the CPU's bits for every rule and type of parameter") {
  const std::string rule = GENERATE(R"("AdamW")", R"("Adagrad")", R"("Lion")", R"("Lamb")",
                                    R"("SGD", "params": {"momentum": 0.9})");
  const Keys keys = {
      kCompact, {"optimizer", R"({"type": )" + rule + "}"}, rate(0.01), bucket(1000)};
  const std::vector<Tensor> tensors = {{"w", {2100}, "unit", {.init = filled_with(0.3F)}},
                                       {"norm", {70}, "unit", {.type = DType::f32}},
                                       {"half", {300}, "unit", {.type = DType::f16}}};
  CAPTURE(rule);
  // The rig's device may be a GPU. One rank of a plain engine never is.
  Model model;
  Unit unit = model.add_unit("unit");
  std::vector<Parameter> parameters;
  parameters.reserve(tensors.size());
  for (const Tensor& each : tensors)
    parameters.push_back(unit.add(each.name, each.shape, each.options));
  Engine alone(World::from_environment(), config_for(0, 1, keys), model,
               {.log = [](LogLevel, std::string_view) {}});
  for (int step = 1; step <= 3; ++step) {
    for (const Parameter parameter : parameters) {
      Gradient loan = alone.gradient(parameter);
      convert(wave(loan.view().elements(), static_cast<float>(step)), loan.view());
      alone.gradient_ready(std::move(loan));
    }
    alone.step();
  }

  const auto seen = on_ranks(2, [&](World& world) {
    Rig rig(world, config_for(3, 2, keys), tensors);
    for (int step = 1; step <= 3; ++step) {
      for (std::size_t t = 0; t < tensors.size(); ++t)
        rig.give(t, wave(rig.size(t), static_cast<float>(step)));
      rig.engine.step();
    }
    return std::vector{rig.read(0), rig.read(1), rig.read(2), rig.weights(0)};
  });
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    Floats expected(tensors[t].shape.elements());
    alone.read(parameters[t], Field::master, expected);
    CHECK(same_bits(seen[1][t], expected));
  }
  CHECK(same_bits(seen[1][3], rounded(seen[1][0])));
}

TEST_CASE("compact moments can be written in either order, and what was read is written exactly") {
  const bool second_first = GENERATE(false, true);
  Floats first = wave(700, 0.9F);
  Floats second = wave(700, 0.4F);
  const auto size = [](std::size_t i) { return i % 3 == 0 ? 1e-3F : 1.0F; };
  for (std::size_t i = 0; i < first.size(); ++i) {
    first[i] *= size(i);
    second[i] = (1.5F + second[i]) * size(i) * size(i);
  }
  const auto seen = on_ranks(2, [&](World& world) {
    Rig rig(world, config_for(2, 2, {kAdam, kCompact}), {{"w", {700}}});
    const auto write = [&](Field field, const Floats& values) {
      rig.engine.write(rig.parameters[0], field, values);
    };
    if (second_first) write(Field::second_moment, second);
    write(Field::first_moment, first);
    if (!second_first) write(Field::second_moment, second);
    const Floats m = rig.read(0, Field::first_moment);
    const Floats v = rig.read(0, Field::second_moment);
    write(Field::first_moment, m);
    write(Field::second_moment, v);
    return std::vector{m, v, rig.read(0, Field::first_moment), rig.read(0, Field::second_moment)};
  })[0];
  double first_error = 0;
  double second_error = 0;
  for (std::size_t i = 0; i < first.size(); ++i) {
    first_error = std::max<double>(first_error, std::abs(seen[0][i] - first[i]) / size(i));
    second_error = std::max<double>(second_error, std::abs(seen[1][i] / second[i] - 1));
  }
  CHECK(first_error < 0.025);
  CHECK(second_error <= 0.0625);
  CHECK(same_bits(seen[2], seen[0]));
  CHECK(same_bits(seen[3], seen[1]));
}

TEST_CASE("AdamW's state is 16.125 bytes a parameter, or 9.0625 if compact", "[cpu]") {
  constexpr std::int64_t kElements = 1 << 17;
  const int stage = GENERATE(2, 3);
  const auto [keys, expected] = GENERATE(
      table<Keys, double>({{{kAdam}, 16.125}, {{kAdam, kCompact}, 9.0625}, {{kAdam, kFp32}, 16}}));
  const Config config = config_for(stage, 2, keys);
  const auto reports = on_ranks(2, [&](World& world) {
    Rig rig(world, config, {{"w", {kElements}}});
    rig.weights(0);
    return rig.engine.memory();
  });
  std::int64_t bytes = 0;
  for (const char* label : {"weights", "masters", "moments", "gradient sums", "gather buffers"})
    bytes += current_bytes(reports[0], label) + current_bytes(reports[1], label);
  // The rest is for the norm.
  CHECK(static_cast<double>(bytes) / kElements == Approx(expected + 0.05).margin(0.05));
}

TEST_CASE("on one CPU host stage 3 reads weights where they lie, but only in a scope", "[cpu]") {
  const auto seen = on_ranks(2, [&](World& world) {
    Rig rig(world, config_for(3, 2),
            {{"a", {900}, "first"}, {"b", {900}, "second", {.frozen = true}}});
    std::vector<const void*> addresses;
    for (const std::size_t t : {0, 1, 0})
      addresses.push_back(rig.engine.forward(rig.unit_of(t))[rig.parameters[t]].address());
    return std::pair(addresses,
                     error_of<InputError>([&] { rig.engine.weights(rig.parameters[0]); }));
  });
  CHECK(seen[0].first == seen[1].first);
  CHECK(seen[0].first[0] != seen[0].first[1]);
  CHECK(seen[0].first[0] == seen[0].first[2]);
  CHECK_HAS(seen[1].second, "exist only in a scope of unit 'first'");
}

}  // namespace zerort::test
