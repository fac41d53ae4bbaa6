// Which ranks share what. Nothing here communicates.
#pragma once

#include <optional>
#include <vector>

#include "zerort/model.hpp"

namespace zerort {

/// Evenly spaced ranks of the job, as one of them sees them.
struct RankGroup {
  int rank = 0;
  int size = 1;
  int first = 0;  ///< In the job. It tells the group from the others of its kind.
  int stride = 1;

  int job_rank(int member) const { return first + member * stride; }
  std::vector<int> job_ranks() const {
    std::vector<int> ranks(size);
    for (int member = 0; member < size; ++member) ranks[member] = job_rank(member);
    return ranks;
  }

  // `length` divides the size.
  /// The run of so many consecutive members that this rank is in.
  RankGroup run(int length) const {
    return {rank % length, length, job_rank(rank - rank % length), stride};
  }
  /// The members that have this rank's place in each such run.
  RankGroup rail(int length) const {
    return {rank / length, size / length, job_rank(rank % length), stride * length};
  }
};

struct Groups {
  /// The tensor index varies fastest. A stage is a preset of the three groups that shard.
  Groups(int stage, int rank, int ranks, int tensor_size = 1)
      : everyone{rank, ranks},
        data{rank / tensor_size, ranks / tensor_size, rank % tensor_size, tensor_size},
        tensor{rank % tensor_size, tensor_size, rank - rank % tensor_size} {
    if (stage >= 1) state = data;
    if (stage >= 2) sums = data;
    if (stage >= 3) weights = data;
  }

  /// Whether each of several groups keeps a copy of the weights.
  bool copies_weights() const { return weights && weights->size < data.size; }
  /// The ranks that add their gradients together in each pass. The rest is done once a step.
  int ranks_in_a_sum() const { return sums ? sums->size : 1; }
  bool has_partial_sums() const { return !sums || sums->size < data.size; }

  /// The ranks that have the same values of a parameter that is not rank-local.
  const RankGroup& replicas(Placement placement) const {
    return placement == Placement::replicated ? everyone : data;
  }
  /// Every tensor rank has a replicated parameter, and only the first one's counts.
  bool is_spare_copy(Placement placement) const {
    return placement == Placement::replicated && tensor.rank != 0;
  }

  RankGroup everyone;
  RankGroup data;    ///< The same tensor slices, and different micro-batches.
  RankGroup tensor;  ///< The same micro-batch, and different slices.
  // Among whom each is sharded: `data`, or for the last two a run of it. None: every rank keeps
  // all.
  std::optional<RankGroup> state;  ///< Masters and moments.
  std::optional<RankGroup> sums;
  std::optional<RankGroup> weights;
};

}  // namespace zerort
