// Files that have more or less than the model that loads them, and frozen integers.
#include <numeric>

#include "runtime/runtime.hpp"
#include "tests/runtime/rig.hpp"
#include "tests/support/scratch.hpp"

namespace zerort::test {
namespace {

std::vector<Tensor> base_and_adapter(float base, bool base_frozen = true,
                                     bool adapter_frozen = false) {
  return {{"base", {1 << 16}, "unit", {.init = filled_with(base), .frozen = base_frozen}},
          {"adapter", {600}, "unit", {.frozen = adapter_frozen}}};
}

void step_on(Rig& rig, std::size_t tensor) {
  rig.give(tensor, 1);
  rig.engine.step();
}

std::uintmax_t size_of_folder(const std::filesystem::path& folder) {
  std::uintmax_t bytes = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) bytes += entry.file_size();
  }
  return bytes;
}

EngineOptions logging_to(std::string& log) {
  return {.log = [&](LogLevel level, std::string_view line) {
    if (level == LogLevel::warning) log += line;
  }};
}

}  // namespace

TEST_CASE("a checkpoint loads into a model with another frozen set") {
  const Keys::value_type kind{"zerort.state", GENERATE("full", "compact")};
  const Scratch scratch;
  on_ranks(2, [&](World& world) {
    Rig rig(world, config_for(3, 2, {kAdam, kind}), base_and_adapter(2));
    step_on(rig, 1);
    Checkpoints(rig.engine, scratch / "saved").save();
    return 0;
  });
  std::string log;
  const auto seen = on_ranks(3, [&](World& world) {
    std::string unused;
    Rig rig(world, config_for(2, 3, {kAdam, kind}), base_and_adapter(7, false, true),
            logging_to(world.rank() == 0 ? log : unused));
    step_on(rig, 0);
    load_checkpoint(rig.engine, scratch / "saved");
    rig.give(0, -1);
    rig.engine.step();
    return std::vector{rig.read(0), rig.weights(1)};
  })[0];
  CHECK(farthest_from(seen[0], 2.1) < 1e-4);  // Adam's first step, from moments of zero.
  CHECK(farthest_from(seen[1], float(BFloat16(-0.1F))) == 0);
  CHECK_HAS(log, "the model has frozen adapter");
  CHECK_HAS(log, "it has no state for base");
}

TEST_CASE("a checkpoint of what is trained leaves out the base, and keeps what was frozen later") {
  const Scratch scratch;
  const Config config = config_for(GENERATE(1, 3), 2, {kAdam});
  const auto seen = on_ranks(2, [&](World& world) {
    {
      Rig rig(world, config, base_and_adapter(2));
      Checkpoints checkpoints(rig.engine, scratch / "saved", 0, Contents::trained);
      step_on(rig, 1);
      checkpoints.save();
      rig.engine.freeze({rig.parameters[1]});
      rig.engine.step();
      checkpoints.save_in_background();
      checkpoints.wait();
    }
    Rig rig(world, config, base_and_adapter(7, true, true));
    const std::string lacking = error_of([&] { load_weights(rig.engine, scratch / "saved"); });
    load_weights(rig.engine, scratch / "saved", Missing::keep);
    load_checkpoint(rig.engine, scratch / "saved");
    export_weights(rig.engine, scratch / "adapter.safetensors", DType::f32,
                   {.contents = Contents::trained});
    const std::vector values{rig.weights(0), rig.weights(1)};
    rig.engine.unfreeze({rig.parameters[0]});
    step_on(rig, 0);
    rig.engine.set_updates(rig.parameters[0], 0);
    return std::pair(values, lacking + error_of<InputError>([&] {
                               load_checkpoint(rig.engine, scratch / "saved");
                             }));
  })[0];
  CHECK(size_of_folder(scratch / "saved") < 20'000);  // The base alone has 131,072 bytes.
  CHECK(farthest_from(seen.first[0], 7) == 0);
  CHECK(farthest_from(seen.first[1], float(BFloat16(-0.1F))) == 0);
  CHECK(std::ranges::equal(SafetensorsReader(scratch / "adapter.safetensors").names(),
                           std::vector{"adapter"}));
  CHECK_HAS(seen.second, "it lacks the model's base");
  CHECK_HAS(seen.second, "it leaves out base, which this engine has trained since");
}

TEST_CASE("what was trained once is never left out, though its count is reset") {
  const Scratch scratch;
  const World world = World::from_environment();
  Rig first(world, config_for(2, 1), base_and_adapter(2, false));
  step_on(first, 0);
  first.engine.freeze({first.parameters[0]});
  first.engine.unfreeze({first.parameters[0]});
  Checkpoints(first.engine, scratch / "first").save();

  Rig second(world, config_for(2, 1), base_and_adapter(2));
  load_checkpoint(second.engine, scratch / "first");
  Checkpoints(second.engine, scratch / "second", 0, Contents::trained).save();

  Rig third(world, config_for(2, 1), base_and_adapter(2));
  load_checkpoint(third.engine, scratch / "second");
  CHECK(farthest_from(third.weights(0), 1) == 0);
}

TEST_CASE("a rank-local parameter that only one rank has trained is saved by all") {
  const Scratch scratch;
  const auto weights = on_ranks(2, [&](World& world) {
    const ParameterOptions own{.skip_if_unused = true, .placement = Placement::rank_local};
    Rig rig(world, config_for(2, 2), {{"expert", {300}, "unit", own}});
    if (world.rank() == 0) rig.give(0, 2);
    rig.engine.step();
    rig.engine.freeze(rig.parameters);
    Checkpoints(rig.engine, scratch / "saved", 0, Contents::trained).save();
    Rig resumed(world, config_for(2, 2), {{"expert", {300}, "unit", own}});
    load_checkpoint(resumed.engine, scratch / "saved");
    return resumed.weights(0);
  });
  CHECK((farthest_from(weights[0], -1) == 0 && farthest_from(weights[1], 0) == 0));
}

TEST_CASE("a job that unfreezes part-way resumes with the bits that it would have had") {
  const auto train = [](const std::filesystem::path& folder, int until) {
    return on_ranks(2, [&](World& world) {
      Rig rig(world, config_for(3, 2, {kAdam}), base_and_adapter(2));
      Engine& engine = rig.engine;
      Checkpoints checkpoints(engine, folder, 0, Contents::trained);
      if (checkpoints.resume() && engine.progress().steps > 1) {
        engine.unfreeze({rig.parameters[0]});
        checkpoints.resume();
      }
      for (std::int64_t step = engine.progress().steps; step < until; ++step) {
        if (step == 1) engine.unfreeze({rig.parameters[0]});
        if (step >= 1) rig.give(0, static_cast<float>(step * step - 3));
        step_on(rig, 1);
      }
      checkpoints.save();
      return rig.read(0);
    })[0];
  };
  const Scratch scratch;
  for (const int until : {1, 2}) train(scratch / "stopped", until);
  CHECK(same_bits(train(scratch / "stopped", 4), train(scratch / "whole", 4)));
}

TEST_CASE("a state that only one of a checkpoint and an engine has gets a warning") {
  const Scratch scratch;
  std::string log;
  for (const char* name : {"ema", "other"}) {
    Rig rig(World::from_environment(), config_for(2, 1), base_and_adapter(2), logging_to(log));
    rig.engine.add_state(name);
    Checkpoints checkpoints(rig.engine, scratch / "saved");
    checkpoints.resume();
    checkpoints.save();
    export_weights(rig.engine, scratch / "model.safetensors");
  }
  CHECK_HAS(log, "it has no state for other:adapter");
  CHECK_HAS(log, "the engine has no state ema:adapter");
  CHECK(SafetensorsReader(scratch / "model.safetensors").names().size() == 2);
}

// One step of SGD at the rate 1, on a gradient of ones, after which the state copied the masters.
// It was saved once, on 2 ranks. Never make it anew.
TEST_CASE("the checkpoint of format version 3 still opens", "[cpu]") {
  Model model;
  Unit unit = model.add_unit("unit");
  const Parameter base = unit.add("base", {300}, {.init = filled_with(7), .frozen = true});
  const Parameter adapter = unit.add("adapter", {600});
  std::vector<std::int8_t> codes(5);
  model.add_buffer("codes", codes);
  Engine engine = start_engine(World::from_environment(), config_for(2, 1), model);
  engine.add_state("copy");
  load_checkpoint(engine, std::filesystem::path(ZERORT_SOURCE_DIR) / "tests/data/checkpoint-v3");
  Floats copy;
  engine.visit_pieces([&](const OwnPiece& piece) {
    std::ranges::copy(piece.state[0].as<float>(), std::back_inserter(copy));
  });
  CHECK(copy == Floats(600, -1));
  CHECK(farthest_from(get(engine, engine.weights(adapter)), -1) == 0);
  CHECK(farthest_from(get(engine, engine.weights(base)), 7) == 0);
  CHECK(codes == std::vector<std::int8_t>{-2, -1, 0, 1, 2});
}

TEST_CASE("weights load around a head of another shape, and a tied matrix can be written once") {
  const Scratch scratch;
  const auto run = [&](std::int64_t classes, float value, const auto& work) {
    Model model;
    Unit unit = model.add_unit("unit");
    const Parameter body = unit.add("body", {600}, {.init = filled_with(value)});
    unit.tie("twin", body);
    const Parameter head = unit.add("head", {classes, 8}, {.init = filled_with(value)});
    std::string log;
    Engine engine =
        start_engine(World::from_environment(), config_for(3, 1), model, logging_to(log));
    work(engine);
    Floats values(600);
    engine.read(body, Field::master, values);
    values.resize(600 + classes * 8);
    engine.read(head, Field::master, std::span(values).subspan(600));
    return std::tuple(values.front(), values.back(), log);
  };
  const std::filesystem::path file = scratch / "model.safetensors";
  run(10, 1,
      [&](Engine& engine) { export_weights(engine, file, DType::bf16, {.tied_once = true}); });
  CHECK(std::ranges::equal(SafetensorsReader(file).names(), std::vector{"body", "head"}));
  const auto [body, head, log] = run(3, 2, [&](Engine& engine) {
    CHECK_HAS(error_of<InputError>([&] { load_weights(engine, file, Missing::keep); }),
              "head has the shape [10, 8]");
    load_weights(engine, file, Missing::keep_other_shapes);
  });
  CHECK((body == 1 && head == 2));
  CHECK_HAS(log, "it has another shape for head, left unchanged");
}

TEMPLATE_TEST_CASE("frozen integers are sharded, gathered, saved and exported as they are", "",
                   std::int8_t, std::int32_t) {
  const int stage = GENERATE(0, 2, 3);
  const Scratch scratch;
  std::vector<TestType> expected(3001);
  // No float has these 32 bits.
  for (std::size_t i = 0; i < expected.size(); ++i)
    expected[i] = static_cast<TestType>(0x7ABCDEF1 - 3 * i);
  for (const bool resumes : {false, true}) {
    const int ranks = resumes ? 3 : 2;
    for (const auto& [seen, refusal] : on_ranks(ranks, [&](World& world) {
           Model model;
           Unit unit = model.add_unit("unit");
           const auto init = [&](const View& values) {
             if (!resumes) std::ranges::copy(expected, values.as<TestType>().begin());
           };
           const Parameter base =
               unit.add_integers("base", {3001}, {.type = dtype_of<TestType>()}, init);
           unit.add("scale", {700});
           Engine engine = start_engine(world, config_for(stage, ranks), model);
           Checkpoints checkpoints(engine, scratch / "saved");
           checkpoints.resume();
           engine.step();
           checkpoints.save();
           export_weights(engine, scratch / "model.safetensors", DType::bf16);
           std::string error = error_of<InputError>([&] { engine.unfreeze({base}); });
           const Scope scope = engine.forward(unit);
           std::vector<TestType> values(3001);
           Device& device = Runtime::of(engine).device();
           device.copy(values.data(), scope[base].address(), 3001 * sizeof(TestType), {});
           device.synchronize({});
           return std::pair(values, error);
         })) {
      CHECK(seen == expected);
      CHECK_HAS(refusal, "'base' has integers, and cannot be trained");
    }
  }
  std::vector<TestType> exported(3001);
  SafetensorsReader(scratch / "model.safetensors").read("base", exported);
  CHECK(exported == expected);
}

}  // namespace zerort::test
