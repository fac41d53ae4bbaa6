// Who owns which elements, and in what order gradients are reduced. Planning allocates nothing of
// the model's size, and gives every rank the same pieces and buckets for what they share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/groups.hpp"
#include "base/model_spec.hpp"
#include "base/settings.hpp"

namespace zerort {

/// The indices from `first` up to `last`, which is left out.
struct IndexRange {
  struct Iterator {
    std::size_t index;
    std::size_t operator*() const { return index; }
    void operator++() { ++index; }
    bool operator==(const Iterator&) const = default;
  };

  std::size_t first = 0;
  std::size_t last = 0;

  Iterator begin() const { return {first}; }
  Iterator end() const { return {last}; }
  std::size_t size() const { return last - first; }
};

/// Elements of one parameter with one owner. A piece starts where a block does, and is never empty.
struct Piece {
  std::size_t parameter;
  std::int64_t offset;
  std::int64_t count;
  int owner;
  /// The elements between it and the next piece of a flat tensor, or that tensor's end.
  std::int64_t padding = 0;

  std::int64_t end() const { return offset + count; }
};

/// Pieces of one type that lie end to end with their padding, as an equal shard for each rank in
/// rank order. That is what NCCL gathers in one call, so only a GPU's plan has them.
struct FlatTensor {
  IndexRange pieces;
  DType type;
  std::int64_t shard;  ///< In elements.
};

/// The pieces of one reduction, shared evenly among the ranks. It never spans two units.
struct Bucket {
  /// With those of any parameter that was frozen later.
  IndexRange pieces;
  /// Empty in that case.
  IndexRange flat_tensors;
  std::vector<std::size_t> parameters;
  std::int64_t elements = 0;
};

class Plan {
 public:
  /// Owners are ranks of the data-parallel group.
  Plan(const ModelSpec& model, const ZeroSettings& zero, DeviceKind device, const Groups& groups);

  /// After parameters have been frozen or unfrozen. Their pieces keep their owners.
  void choose_buckets(const ModelSpec& model);

  const Groups& groups() const { return groups_; }
  std::int64_t bucket_elements() const { return bucket_elements_; }
  /// The most of one rank's elements, in whole blocks, that a reduction needs buffers for. At stage
  /// 3 on a GPU a bucket is a whole unit, and goes through them in several rounds.
  std::int64_t largest_share() const { return largest_share_; }

  const std::vector<Piece>& pieces() const { return pieces_; }
  /// In the order of reduction: the reverse of the model's. Only trainable parameters that the
  /// ranks share are in buckets.
  const std::vector<Bucket>& buckets() const { return buckets_; }
  const std::vector<FlatTensor>& flat_tensors() const { return flat_tensors_; }
  /// In the order of their elements.
  IndexRange pieces_of(std::size_t parameter) const { return parameters_[parameter].pieces; }
  /// Those that have any of `count` elements from `first` on.
  IndexRange pieces_of(std::size_t parameter, std::int64_t first, std::int64_t count) const;
  IndexRange buckets_of(std::size_t parameter) const { return parameters_[parameter].buckets; }
  IndexRange flat_tensors_of(std::size_t parameter) const {
    return parameters_[parameter].flat_tensors;
  }

  /// Whether this rank has all of the parameter's weights at all times.
  bool resident(std::size_t parameter) const { return parameters_[parameter].resident; }
  /// Whether this rank reduces the piece. A rank-local parameter is one piece, which it owns.
  bool owns(const Piece& piece) const { return piece.owner == groups_.data.rank; }
  /// Whether this rank keeps the master and moments of a trainable piece, and updates it.
  bool holds_state(const Piece& piece) const { return owns(piece) || !groups_.state; }
  /// The member of the group of sums that has the piece's. The owner is that member of its own.
  int sum_holder(const Piece& piece) const { return piece.owner % groups_.ranks_in_a_sum(); }
  bool holds_sum(const Piece& piece) const {
    return sum_holder(piece) == groups_.data.rank % groups_.ranks_in_a_sum();
  }
  /// The member of a group of weights that keeps a copy of the piece. It keeps those of consecutive
  /// owners, so that a flat tensor still has one equal shard for each member.
  int copy_holder(const Piece& piece) const {
    return piece.owner / (groups_.data.size / groups_.weights->size);
  }

 private:
  struct ParameterPlan {
    IndexRange pieces;
    IndexRange buckets;
    IndexRange flat_tensors;
    bool resident = true;
  };
  /// A bucket, if any of its parameters is trainable.
  struct Cut {
    IndexRange pieces;
    IndexRange flat_tensors;
    std::int64_t share;
  };
  struct Span {
    std::size_t parameter;
    std::int64_t offset;
    std::int64_t count;
  };

  void choose_residents(const ModelSpec& model, const ZeroSettings& zero);
  void plan_unit(const ModelSpec& model, std::size_t unit);
  void cut(const ModelSpec& model, std::vector<std::size_t> parameters);
  void add_cut(const ModelSpec& model, std::span<const Span> spans);
  // Each gives the spans their owners, and returns the most elements that one of them got.
  std::int64_t share_in_turn(std::span<const Span> spans, bool trainable);
  std::int64_t share_equally(std::span<const Span> spans, DType type);
  template <class ShareOf>
  void assign_owners(std::span<const Span> spans, const ShareOf& share_of);
  static std::int64_t blocks_of(std::span<const Span> spans);
  void add_piece(const Piece& piece);

  Groups groups_;
  bool flat_;
  std::int64_t bucket_elements_;
  std::int64_t largest_share_ = 0;
  std::vector<Piece> pieces_;
  std::vector<Cut> cuts_;
  std::vector<Bucket> buckets_;
  std::vector<FlatTensor> flat_tensors_;
  std::vector<ParameterPlan> parameters_;
  // Who gets the next odd block, of frozen and of trainable parameters.
  std::int64_t turns_[2] = {0, 0};
};

}  // namespace zerort
