// A tensor that the ranks of a tensor group share out, described as the whole that it is.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "zerort/zerort.hpp"

namespace zerort::eigen {

/// This rank's place in its tensor group, which a model needs before there is an engine.
struct TensorRank {
  int index = 0;
  int size = 1;
  bool overlap = false;  ///< The config's `tp_overlap_comm`.

  /// Local.
  static TensorRank of(const World& world, const Config& config) {
    const int size = config.tensor_parallel_size();
    return {world.rank() % size, size, config.tensor_parallel_overlap()};
  }
};

/// Declares this rank's slice of a tensor. In a tensor group of one, that is a plain parameter.
class ShardedParameter {
 public:
  /// Local. `shape` and `options.init` are the whole tensor's. Each tensor rank calls `init` and
  /// keeps its slice, so it must give all of them the same values: seed it for this tensor alone.
  /// Throws InputError unless the group divides `options.split_dimension`.
  ShardedParameter(Unit& unit, const std::string& name, const Shape& shape, TensorRank rank,
                   ParameterOptions options = {})
      : ranks_(static_cast<std::size_t>(rank.size)), frozen_(options.frozen) {
    std::vector<std::int64_t> extents(shape.extents().begin(), shape.extents().end());
    if (rank.size > 1) {
      const auto split = static_cast<std::size_t>(options.split_dimension);
      if (split >= extents.size() || extents[split] % rank.size != 0) {
        throw InputError(name + " is " + shape.to_string() + ", so its dimension " +
                         std::to_string(options.split_dimension) + " cannot be split among " +
                         std::to_string(rank.size) + " tensor-parallel ranks");
      }
      extents[split] /= rank.size;
      run_ = static_cast<std::size_t>(Shape(std::span(extents).subspan(split)).elements());
      options.placement = Placement::tensor_sharded;
      if (options.init) options.init = slice_of(std::move(options.init), rank.index);
    }
    parameter_ = unit.add(name, Shape(extents), std::move(options));
  }

  Parameter parameter() const { return parameter_; }
  bool frozen() const { return frozen_; }

  /// Collective. Every rank gets the whole tensor.
  void read(Engine& engine, Field field, std::span<float> whole) const {
    if (ranks_ == 1) return engine.read(parameter_, field, whole);
    std::vector<float> mine(whole.size() / ranks_);
    std::vector<float> all(whole.size());
    engine.read(parameter_, field, mine);
    engine.tensor_group().all_gather(mine, all);
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      for (std::size_t at = 0; at < mine.size(); at += run_) {
        std::copy_n(&all[rank * mine.size() + at], run_, &whole[at * ranks_ + rank * run_]);
      }
    }
  }

 private:
  using Init = decltype(ParameterOptions::init);

  Init slice_of(Init init, std::size_t rank) const {
    return [init = std::move(init), rank, ranks = ranks_, run = run_](std::span<float> mine) {
      std::vector<float> whole(mine.size() * ranks);
      init(whole);
      for (std::size_t at = 0; at < mine.size(); at += run) {
        std::copy_n(&whole[at * ranks + rank * run], run, &mine[at]);
      }
    };
  }

  Parameter parameter_;
  std::size_t ranks_;
  std::size_t run_ = 0;  // The whole tensor is dealt out to the ranks in runs of this length.
  bool frozen_;
};

}  // namespace zerort::eigen
