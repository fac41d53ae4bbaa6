// Tensors that differ from rank to rank: tensor-parallel slices, rank-local parameters and buffers.
#include "tests/checkpoint/on_ranks.hpp"

using namespace zerort;
using namespace zerort::test;

namespace {

constexpr std::int64_t kRows = 12;
constexpr std::int64_t kColumns = 60;

/// A rank's slice of the matrix whose elements count up from `start`.
std::vector<float> counting_slice(int dimension, int slices, int slice, float start) {
  std::vector<float> values;
  for (std::int64_t i = 0; i < kRows * kColumns; ++i) {
    const std::int64_t owner =
        dimension == 0 ? i / kColumns / (kRows / slices) : i % kColumns / (kColumns / slices);
    if (owner == slice) values.push_back(start + static_cast<float>(i));
  }
  return values;
}

/// That matrix, sliced, beside a replicated bias.
struct SlicedJob {
  SlicedJob(const World& world, int stage, int dimension, int slices, bool counting) {
    const Shape shape =
        dimension == 0 ? Shape{kRows / slices, kColumns} : Shape{kRows, kColumns / slices};
    matrix = unit.add("matrix", shape,
                      {.placement = Placement::tensor_sharded, .split_dimension = dimension});
    bias = unit.add("bias", {300});
    Config config = sgd_config(stage, "1");
    config.set("tensor_parallel.autotp_size", std::to_string(slices));
    engine.emplace(world, config.set("optimizer.params.momentum", "0.5"), model);
    slice = engine->tensor_group().rank();
    if (counting) engine->write(matrix, Field::master, counting_slice(dimension, slices, slice, 0));
  }

  Model model;
  Unit unit = model.add_unit("unit");
  Parameter matrix, bias;
  std::optional<Engine> engine;
  int slice = 0;
};

/// Rank-local experts of three elements, beside a shared parameter and a buffer.
struct ExpertJob {
  ExpertJob(const World& world, const std::vector<std::string>& names) {
    unit.add("shared", {2});
    for (const std::string& name : names) {
      experts.push_back(unit.add(name, {3}, {.placement = Placement::rank_local}));
    }
    model.add_buffer("statistic", statistic);
    engine.emplace(world, sgd_config(3, "1"), model);
  }

  Model model;
  Unit unit = model.add_unit("unit");
  std::vector<Parameter> experts;
  std::array<float, 1> statistic{};
  std::optional<Engine> engine;
};

using ExpertNames = std::vector<std::vector<std::string>>;
using Values = std::vector<std::vector<float>>;

/// Expert i of rank r holds 10r + i, and the rank's buffer holds r.
void save_experts(const Scratch& scratch, const ExpertNames& names) {
  World::run_threads(static_cast<int>(names.size()), [&](World& world) {
    ExpertJob job(world, names[world.rank()]);
    job.statistic[0] = static_cast<float>(world.rank());
    for (float value = 10 * job.statistic[0]; const Parameter expert : job.experts) {
      job.engine->write(expert, Field::master, std::vector<float>(3, value++));
    }
    Checkpoints(*job.engine, scratch.path()).save();
    export_weights(*job.engine, scratch / "export");
  });
}

/// Each rank's buffer, and then the value of each of its experts.
Values load_experts(const std::filesystem::path& path, const ExpertNames& names) {
  return on_each_rank(static_cast<int>(names.size()), [&](World& world) {
    ExpertJob job(world, names[world.rank()]);
    if (path.filename() == "export") {
      load_weights(*job.engine, path);
    } else {
      load_checkpoint(*job.engine, path);
    }
    std::vector<float> seen{job.statistic[0]};
    for (const Parameter expert : job.experts) seen.push_back(values_of(*job.engine, expert, 3)[2]);
    return seen;
  });
}

}  // namespace

TEST_CASE("tensor-parallel slices load at any size and along any dimension") {
  const Scratch scratch;
  World::run_threads(4, [&](World& world) {
    SlicedJob job(world, 2, 1, 2, true);
    step_with(*job.engine, job.unit, {job.matrix, job.bias}, 1);
    Checkpoints(*job.engine, scratch.path()).save();
    export_weights(*job.engine, scratch / "export");
  });
  std::vector<float> exported(kRows * kColumns);
  const SafetensorsReader reader(scratch / "export");
  CHECK(reader.find("matrix")->shape == Shape{kRows, kColumns});
  reader.read("matrix", exported);
  CHECK(exported == counting_slice(0, 1, 0, -1));

  for (const auto& layout : {std::array{1, 0, 1}, {2, 1, 2}, {6, 1, 3}, {4, 0, 2}}) {
    const int dimension = layout[1];
    const int slices = layout[2];
    CAPTURE(layout);
    const int wrong = on_all_ranks(layout[0], [&](World& world) {
      SlicedJob job(world, 3, dimension, slices, false);
      const auto differs = [&](float start) {
        const std::vector<float> expected = counting_slice(dimension, slices, job.slice, start);
        return values_of(*job.engine, job.matrix, expected.size()) == expected ? 0 : 1;
      };
      load_checkpoint(*job.engine, scratch.path());
      step_with(*job.engine, job.unit, {job.matrix, job.bias}, 1);  // By 1.5, with the momentum.
      int count = differs(-2.5F) + (values_of(*job.engine, job.bias, 300)[299] == -2.5F ? 0 : 1);
      load_weights(*job.engine, scratch / "export");
      return count + differs(-1);
    });
    CHECK(wrong == 0);
  }
}

TEST_CASE("a rank-local parameter follows its name to any rank, and buffers stay with theirs") {
  const Scratch scratch;
  save_experts(scratch, {{"a", "b"}, {"c"}});
  CHECK(load_experts(scratch.path(), {{"c"}, {}, {"b", "a"}}) == Values{{0, 10}, {1}, {0, 1, 0}});
  CHECK(load_experts(scratch.path(), {{"a", "b", "c"}}) == Values{{0, 0, 1, 10}});
  CHECK(load_experts(scratch / "export", {{"c"}, {"b"}}) == Values{{0, 10}, {0, 1}});
  CHECK_HAS(error_of<InputError>([&] { load_experts(scratch.path(), {{"a"}, {"c"}}); }),
            "it has rank 0's b, which the model lacks");
  CHECK_HAS(error_of<InputError>([&] { load_experts(scratch.path(), {{"a", "b"}, {"b", "c"}}); }),
            "2 ranks have a rank-local parameter of that name");
}

TEST_CASE("rank-local parameters of one name stay with their ranks") {
  const Scratch scratch;
  save_experts(scratch, {{"e"}, {"e"}});
  CHECK(load_experts(scratch.path(), {{"e"}, {"e"}}) == Values{{0, 0}, {1, 10}});
  CHECK(load_experts(scratch / "export", {{"e"}, {"e"}}) == Values{{0, 0}, {0, 10}});
  CHECK_HAS(error_of<InputError>([&] { load_experts(scratch.path(), {{"e"}}); }), "rank 1's e");
  CHECK_HAS(error_of<InputError>([&] { load_experts(scratch.path(), {{"e"}, {"e"}, {"e"}}); }),
            "none is this rank's");
}
