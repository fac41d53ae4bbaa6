#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "comm/connections.hpp"
#include "comm/reduction/reduction_method.hpp"

namespace zerort {

/// How the ranks' gradients get into their owners' FP32 sums.
class Reduction {
 public:
  explicit Reduction(ReductionMethod method) : method_(std::move(method)) {}
  virtual ~Reduction() = default;

  /// Collective. Later work on the parts' `stream` may overwrite the terms, but finds the sums
  /// complete only after finish().
  virtual void reduce(const Tag& tag, std::vector<ReducePiece> pieces) = 0;
  virtual void finish() {}
  /// What the terms are multiplied by on the way. The update divides it out again.
  double factor() const { return method_.factor(); }
  /// For the start-up log.
  const std::string& description() const { return method_.description; }

 protected:
  const ReductionMethod method_;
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
  /// Device memory that peers can reach.
  Allocate scratch;
  /// The most elements of one owner that a round takes, in whole blocks.
  std::int64_t largest_share;
  DType widest_terms;

  Transport& transport() const { return connections.transport(group); }
  /// Collective. Room for so many owners' shares.
  Buffer allocate_shares(DType type, std::int64_t shares) const;
};

/// Collective.
std::unique_ptr<Reduction> make_reduction(const Settings& settings, const ReductionParts& parts);

}  // namespace zerort
