#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "comm/connections.hpp"
#include "comm/reduction/reduction_method.hpp"

namespace zerort {

/// The memory that a reduction may take for its own use.
struct ReductionScratch {
  /// Room for so many owners' shares.
  Buffer shares(DType type, std::int64_t count) const {
    const std::int64_t bytes = bytes_of(type, count * largest_share);
    return bytes > 0 ? allocate(bytes) : Buffer{};
  }

  /// Device memory that peers can reach.
  Allocate allocate;
  /// The most elements of one owner that a round takes, in whole blocks.
  std::int64_t largest_share = 0;
  DType widest_terms = DType::f32;
};

/// How the ranks' gradients get into their owners' FP32 sums.
class Reduction {
 public:
  explicit Reduction(ReductionMethod method) : method_(std::move(method)) {}
  virtual ~Reduction() = default;

  /// Local. Before the first reduction, and whenever the buckets have changed.
  void reserve(const ReductionScratch& scratch) {
    largest_share_ = scratch.largest_share;
    allocate(scratch);
  }
  /// Collective. Later work on the parts' `stream` may overwrite the terms, but finds the sums
  /// complete only after finish().
  virtual void reduce(const Tag& tag, std::vector<ReducePiece> pieces) = 0;
  virtual void finish() {}
  /// What the terms are multiplied by on the way. The update divides it out again.
  double factor() const { return method_.factor(); }
  /// For the start-up log.
  const std::string& description() const { return method_.description; }

 protected:
  virtual void allocate(const ReductionScratch& scratch) = 0;

  const ReductionMethod method_;
  std::int64_t largest_share_ = 0;
};

/// What a reduction may build on. It all outlives the reduction.
struct ReductionParts {
  Connections& connections;
  RankGroup group;
  Device& device;
  Kernels& kernels;
  Stream stream;
  /// For what crosses the network while `stream` goes on to the next terms. It may be the same.
  Stream network_stream;
};

/// Collective.
std::unique_ptr<Reduction> make_reduction(const Settings& settings, const ReductionParts& parts);

}  // namespace zerort
