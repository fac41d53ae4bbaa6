#include "memory/plan.hpp"

#include <algorithm>

#include "base/blocks.hpp"
#include "memory/state/layout.hpp"
#include "tests/memory/random_model.hpp"
#include "tests/support/check.hpp"

namespace zerort::test {
namespace {

ModelSpec model_of_sizes(std::initializer_list<std::int64_t> sizes) {
  Model model;
  Unit unit = model.add_unit("unit");
  int number = 0;
  for (const std::int64_t size : sizes) unit.add(std::to_string(number++), {size});
  return ModelSpec::snapshot(model, DType::bf16);
}

bool covers_each_element_once(const ModelSpec& model, const Plan& plan) {
  std::size_t pieces = 0;
  for (std::size_t parameter = 0; parameter < model.parameters.size(); ++parameter) {
    std::int64_t covered = 0;
    for (const std::size_t index : plan.pieces_of(parameter)) {
      const Piece& piece = plan.pieces()[index];
      if (piece.parameter != parameter || piece.offset != covered || piece.offset % kBlock != 0 ||
          piece.count <= 0 || piece.owner < 0 || piece.owner >= plan.groups().data.size) {
        return false;
      }
      covered += piece.count;
      ++pieces;
    }
    if (covered != model.parameters[parameter].elements()) return false;
  }
  return pieces == plan.pieces().size();
}

/// The difference in blocks between the busiest rank and the idlest, over the pieces that count.
template <class Counts>
std::int64_t imbalance(const Plan& plan, IndexRange pieces, const Counts& counts) {
  std::vector<std::int64_t> blocks(plan.groups().data.size);
  for (const std::size_t index : pieces) {
    const Piece& piece = plan.pieces()[index];
    if (counts(piece)) blocks[piece.owner] += blocks_in(piece.count);
  }
  return std::ranges::max(blocks) - std::ranges::min(blocks);
}

bool every_piece(const Piece& /*piece*/) { return true; }

}  // namespace

TEST_CASE("a plan covers every element once, and shares the blocks evenly") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    CAPTURE(trial);
    const ModelSpec model = random_model(random);
    const int ranks = 1 + static_cast<int>(random() % 7);
    const ZeroSettings zero{.stage = static_cast<int>(random() % 4),
                            .reduce_bucket_size = std::int64_t{1} << random() % 17};
    const Plan plan(model, zero, DeviceKind::cpu, {zero.stage, 0, ranks});
    REQUIRE(covers_each_element_once(model, plan));

    for (const bool trainable : {true, false}) {
      REQUIRE(imbalance(plan, {0, plan.pieces().size()}, [&](const Piece& piece) {
                const ParameterSpec& spec = model.parameters[piece.parameter];
                return !spec.local() && spec.trainable() == trainable;
              }) <= 1);
    }

    std::int64_t unbucketed = 0;
    for (const ParameterSpec& spec : model.parameters) {
      if (spec.trainable() && !spec.local()) unbucketed += spec.elements();
    }
    for (const Bucket& bucket : plan.buckets()) {
      REQUIRE(imbalance(plan, bucket.pieces, every_piece) <= 1);
      REQUIRE(bucket.elements <= round_up(zero.reduce_bucket_size, kBlock * ranks));
      unbucketed -= bucket.elements;
    }
    REQUIRE(unbucketed == 0);
  }
}

TEST_CASE("all ranks plan alike, and hold one aligned master for each element among them") {
  std::mt19937 random(2);
  for (int trial = 0; trial < 100; ++trial) {
    CAPTURE(trial);
    const ModelSpec model = random_model(random);
    const int ranks = 2 + static_cast<int>(random() % 4);
    const ZeroSettings zero{.stage = 1 + static_cast<int>(random() % 3),
                            .reduce_bucket_size = 2000};
    const Plan first(model, zero, DeviceKind::cpu, {zero.stage, 0, ranks});
    for (int rank = 0; rank < ranks; ++rank) {
      const Plan plan(model, zero, DeviceKind::cpu, {zero.stage, rank, ranks});
      const Layout masters = StateLayouts(model, plan).masters;
      REQUIRE(plan.pieces().size() == first.pieces().size());
      bool sound = true;
      std::int64_t end = 0;
      for (std::size_t index = 0; index < plan.pieces().size(); ++index) {
        const Piece& agreed = first.pieces()[index];
        const ParameterSpec& spec = model.parameters[agreed.parameter];
        // FP32 weights are their own masters.
        const bool mine = spec.trainable() && spec.type() == DType::bf16 &&
                          (spec.local() || agreed.owner == rank);
        sound = sound && plan.pieces()[index].count == agreed.count && masters.has(index) == mine;
        if (!masters.has(index)) continue;
        sound = sound && masters.offset(index) >= end && masters.offset(index) % kAlignment == 0;
        end = masters.offset(index) + agreed.count * 17 / 8;
      }
      REQUIRE(sound);
      REQUIRE(end <= masters.bytes());
    }
  }
}

TEST_CASE("a tensor of more than 2^32 elements is planned without loss") {
  constexpr std::int64_t kElements = (std::int64_t{1} << 32) + 6;
  const ModelSpec model = model_of_sizes({kElements});
  const int ranks = GENERATE(1, 2, 3);
  std::int64_t sum_bytes = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const Plan plan(model, {.stage = 3}, DeviceKind::cpu, {3, rank, ranks});
    CHECK(covers_each_element_once(model, plan));
    CHECK(imbalance(plan, {0, plan.pieces().size()}, every_piece) <= 1);
    sum_bytes += StateLayouts(model, plan).sums.bytes();
  }
  CHECK(sum_bytes == (std::int64_t{1} << 34) + kAlignment);
}

TEST_CASE("buckets go in the reverse of the model's order, and a large tensor ends its own") {
  const Plan plan(model_of_sizes({10, 20, 1300, 30}), {.stage = 2, .reduce_bucket_size = 1024},
                  DeviceKind::cpu, {2, 0, 2});
  std::vector<std::vector<std::size_t>> members;
  for (const Bucket& bucket : plan.buckets()) members.push_back(bucket.parameters);
  CHECK(members == std::vector<std::vector<std::size_t>>{{3, 2}, {2}, {1, 0}});
}

TEST_CASE("stage 3 keeps small parameters resident, up to the model's limit") {
  const Plan plan(
      model_of_sizes({100, 101, 100, 100, 50}),
      {.stage = 3, .param_persistence_threshold = 100, .model_persistence_threshold = 250},
      DeviceKind::cpu, {3, 0, 2});
  std::vector<bool> resident(5);
  for (std::size_t i = 0; i < resident.size(); ++i) resident[i] = plan.resident(i);
  CHECK(resident == std::vector{true, false, true, false, true});
}

}  // namespace zerort::test
